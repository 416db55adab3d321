import pytest

from judgeloop.resources import share_out
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe

SERVICES = ["judge", "rollout", "trainer"]
EMBEDDED_JUDGE = {
    "backend": {"kind": "embedded", "model": "judge"},
    "tasks": {"task": {"grader": "rubric", "criteria": [{"text": "It is kind."}]}},
}


@pytest.fixture(autouse=True)
def no_thread_setting(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")


def share(cores=8, gpus=(), **sections):
    recipe = Recipe(run_dir="run", model={"name": "policy"}, data={"train": "train.jsonl"}, **sections)
    return share_out(recipe, SERVICES, cores, list(gpus))


def variable(allotments, name):
    return [allotments[service].env.get(name) for service in SERVICES]


def test_cores_go_to_the_services_that_compute():
    assert variable(share(), "OMP_NUM_THREADS") == [None, "4", "4"]
    assert variable(share(judge=EMBEDDED_JUDGE), "OMP_NUM_THREADS") == ["2", "2", "4"]
    assert variable(share(cores=2, judge=EMBEDDED_JUDGE), "OMP_NUM_THREADS") == ["1", "1", "1"]


def test_one_gpu_is_split_explicitly_unless_the_recipe_has_done_so():
    shared = share(gpus="0", rollout={"engine": "vllm"})
    assert variable(shared, "CUDA_VISIBLE_DEVICES") == [None, "0", "0"]
    assert shared["rollout"].overrides == ["rollout.vllm.gpu_memory_share=0.45"]
    assert shared["trainer"].overrides == ["train.gpu_memory_share=0.45"]
    chosen = share(gpus="0", rollout={"engine": "vllm", "vllm": {"gpu_memory_share": 0.3}})
    assert (chosen["rollout"].overrides, chosen["trainer"].overrides) == ([], ["train.gpu_memory_share=0.6"])


def test_the_learner_has_a_gpu_to_itself_when_there_are_two():
    two = share(gpus="57", rollout={"engine": "vllm"}, judge=EMBEDDED_JUDGE)
    assert variable(two, "CUDA_VISIBLE_DEVICES") == ["7", "7", "5"]
    assert (two["trainer"].overrides, two["judge"].env["JUDGELOOP_GPU_SHARE"]) == ([], "0.45")
    four = share(gpus="0123", rollout={"engine": "vllm"}, judge=EMBEDDED_JUDGE)
    assert variable(four, "CUDA_VISIBLE_DEVICES") == ["2", "1,3", "0"]
    assert not any(allotment.overrides for allotment in four.values())


def test_a_judges_own_share_counts_and_defaults_that_are_spelt_out_do_not():
    judge = EMBEDDED_JUDGE | {
        "backend": {"kind": "vllm", "model": "judge", "vllm": {"gpu_memory_share": 0.7}}
    }
    assert share(gpus="01", judge=judge)["rollout"].overrides == ["rollout.vllm.gpu_memory_share=0.2"]
    resolved = share(gpus="0", rollout={"vllm": {"gpu_memory_share": 0.9}}, train={"gpu_memory_share": 1})
    assert resolved["trainer"].overrides == ["train.gpu_memory_share=0.45"]
    with pytest.raises(InputError, match="adds up to over 1"):
        share(gpus="0", rollout={"vllm": {"gpu_memory_share": 0.6}}, train={"gpu_memory_share": 0.6})
