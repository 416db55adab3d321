"""`make test-gpu`: the learner's proof, `check`'s estimate against its peak, and short whole runs."""

import importlib.util
import warnings

import pytest

from benchmarks.gpu_learner import save_random_qwen3
from tests.gpu import learner_proof as proof
from tests.support.estimates import estimated_memory
from tests.support.runs import run, write_recipe

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    if not proof.ON_GPU:
        warnings.warn("torch finds no GPU, so none was proved. These tests ran on the CPU.", stacklevel=1)
    return save_random_qwen3(tmp_path_factory.mktemp("qwen3"), **proof.MODEL)


@pytest.mark.parametrize("kind", proof.LAYERS)
def test_gradients_are_the_plain_references(kind, tmp_path):
    proof.prove_gradients(kind, tmp_path)


def test_peak_memory_is_what_check_estimates(model, tmp_path):
    peak = proof.prove_memory(model)
    settings = f"model.device={proof.DEVICE}", f"model.dtype={proof.DTYPE}"
    estimate = estimated_memory(tmp_path, model, proof.PROMPT, proof.ANSWER, proof.SAMPLES, *settings)
    print(f"check estimates {estimate.learner_gpu / 2**20:,.0f} MiB")
    assert estimate.learner_gpu == pytest.approx(peak, rel=proof.TOLERANCE)


def test_steps_are_taken_with_and_without_compiled_layers(model, caplog):
    caplog.set_level("WARNING", "torch.__trace")  # the compiler's thousands of empty lines
    proof.report_speed(model)  # it fails if an update is not applied. The speed is only printed


@pytest.mark.parametrize("engine", ["embedded", "vllm"])
def test_a_short_run_stays_on_policy(engine, tiny_model, tmp_path):
    if engine == "vllm" and not (proof.ON_GPU and importlib.util.find_spec("vllm")):
        pytest.skip("this needs a GPU and the `vllm` extra")
    letter = {"tasks": {"task": {"grader": "regex", "pattern": "e"}}}
    recipe = write_recipe(tmp_path, tiny_model, judge=letter, train={"steps": 4, "max_staleness": 0})
    steps = run(recipe, f"rollout.engine={engine}", f"model.device={proof.DEVICE}", "model.dtype=bfloat16")
    gaps = [step["logprob_gap"] for step in steps if step["updates"]]
    assert len(gaps) >= 2 and max(gaps) < 0.05
