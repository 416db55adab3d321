"""`judgeloop launch slurm` on a real controller."""

import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from judgeloop.launch.slurm.jobs import plan_jobs
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe
from tests.deploy.hub import Hub
from tests.support.runs import VOWELS, read_json, read_lines, write_recipe
from tests.support.services import VLLM_CPU, wait_for

deploy = pytest.mark.deploy
PATIENCE = 400

GRADER = """
import os, time
from vowels import share

def score(response):
    time.sleep(0.5 * os.path.exists(os.environ["SLOW_FILE"]))
    return share(response)
"""
ACTIVATE = f"(($# == 0)) && export PATH={Path(sys.executable).parent}:$PATH SLOW_FILE=$PWD/slow\n"
APPTAINER = """#!/bin/bash
printf '%s\\n' "$@" >>"$0.calls"
until [[ $1 == *.sif ]]; do shift; done
exec "${@:2}"
"""
VOWEL_SHARE = "def share(text):\n    return sum(map(text.count, 'aeiou')) / (len(text) + 1)\n"


@pytest.fixture
def user(controller, tiny_model, tmp_path):
    """A project, an empty home, a scratch disk with an awkward name, and a model on the Hub."""
    project, home, scratch = tmp_path / "project", tmp_path / "home", tmp_path / "it's 100% scratch"
    for folder in (project, home):
        folder.mkdir()
    (project / "grader.py").write_text(GRADER)
    (project / "vowels.py").write_text(VOWEL_SHARE)
    (project / "activate").write_text(ACTIVATE)
    recipe = write_recipe(
        project,
        "lab/tiny",
        judge={"tasks": {"task": {"grader": "python", "file": "grader.py"}}},
        train={"steps": 3, "max_staleness": 1},
        slurm={"setup": ["source ./activate  # beside the recipe"], "poll_seconds": 1, "time": "1h"},
    )
    on_cpu = recipe.read_text().replace("model:\n", "model:\n  device: cpu\n", 1)
    recipe.write_text(on_cpu.replace("run_dir: run\n", ""))
    with controller.entered():
        hub = Hub()
    hub.add_model("lab/tiny", tiny_model)
    env = os.environ | hub.env(home) | {"HOME": str(home), "SCRATCH": str(scratch), "SBATCH_PARTITION": "gpu"}
    env = {name: value for name, value in env.items() if name not in ("HF_HOME", "JUDGELOOP_CACHE_DIR")}

    def launch(*arguments, check=True, **variables):
        result = controller.judgeloop("launch", "slurm", recipe, *arguments, env=env | variables, check=check)
        if logs := re.search("^Logs +(.*)", result.stdout, re.MULTILINE):
            me.run_dir = Path(logs[1]).parent
        return result

    me = SimpleNamespace(project=project, home=home, scratch=scratch / "judgeloop", hub=hub, launch=launch)
    me.steps = lambda: [line["step"] for line in read_lines(me.run_dir / "metrics.jsonl")]
    me.log = lambda name: (me.run_dir / f"services/{name}.log").read_text()
    with hub:
        yield me
        controller.clear()
    for log in scratch.glob("*/runs/*/services/*.log"):
        print(f"==> {log.name}\n{log.read_text()[-3000:]}")


def more_steps(user, cluster):
    before = len(user.steps())
    wait_for(lambda: len(user.steps()) > before + 3 or not cluster.jobs(), PATIENCE)
    assert cluster.jobs()


def until_empty(cluster):
    wait_for(lambda: not cluster.jobs(), PATIENCE)


@deploy
def test_three_jobs_train_through_a_time_limit_a_requeue_and_a_lost_judge(controller, user):
    (user.project / "slow").touch()
    placed = ["slurm.judge.partition=cpu", "slurm.rollout.memory=2G", "slurm.options=[--comment=a b]"]
    placed += ["slurm.rollout.gpus=1", "slurm.trainer.gpus=1", "slurm.checkpoint_margin_seconds=1800"]
    dry = user.launch("train.steps=100000", *placed, "--dry-run").stdout
    assert (controller.jobs(), list(user.scratch.glob("launches/*/*"))) == ([], [])
    assert "scored a made-up answer" in dry
    user.launch("train.steps=100000", *placed)
    (snapshot,) = user.scratch.glob("launches/*/1")
    requests = len(user.hub.requests)
    assert user.hub.requests.count(("GET", f"/lab/tiny/resolve/{1:040x}/model.safetensors")) == 1
    for job, role, _ in controller.jobs():
        script = controller.run("scontrol", "write", "batch_script", job, "-").stdout
        assert f"{snapshot}/{role}.sbatch <==\n{script}" in dry
    asked = {role: controller.details(job) for job, role, _ in controller.jobs()}
    assert list(asked) == ["judge", "rollout", "trainer"]
    assert ("Partition=cpu" in asked["judge"], "gres" in asked["judge"]) == (True, False)
    assert all(
        word in asked["rollout"]
        for word in ("Partition=gpu", "gres:gpu:1", "MinMemoryNode=2G", "Comment=a b")
    )

    (user.project / "vowels.py").write_text("raise SystemExit('a restart ran other code')")
    assert "has jobs in the queue" in user.launch(check=False).stderr
    more_steps(user, controller)
    token_file = snapshot.parent / "token.env"
    assert token_file.stat().st_mode & 0o777 == 0o600
    assert "JUDGELOOP_TOKEN" in controller.judgeloop("status", user.run_dir, check=False).stderr
    assert "running at step" in controller.judgeloop("status", user.run_dir, "--env-file", token_file).stdout

    judge = controller.job("judge")
    controller.run("scancel", judge)
    wait_for(lambda: controller.job("judge") not in (None, judge))
    more_steps(user, controller)

    first = controller.job("trainer")
    rollout = controller.job("rollout")
    for job in (rollout, first):
        controller.run("scontrol", "update", f"job={job}", "TimeLimit=30")  # so Slurm itself sends the signal
    wait_for(lambda: controller.job("trainer") not in (None, first), PATIENCE)
    signalled_at = read_json(user.run_dir / "summary.json")["step"]
    assert "Stopped by SIGUSR1" in user.log("trainer")
    assert controller.job("rollout") not in (None, rollout)
    more_steps(user, controller)

    second = controller.job("trainer")
    controller.run("scontrol", "requeue", second)
    wait_for(lambda: controller.job("trainer", "PENDING"))
    requeued_at = len(user.steps())
    more_steps(user, controller)
    assert controller.job("trainer") == second

    controller.judgeloop("stop", user.run_dir, "--env-file", token_file)
    until_empty(controller)
    starts = read_json(user.run_dir / "manifest.json")["starts"]
    assert [start["from_step"] for start in starts] == [0, signalled_at, requeued_at]
    assert user.steps() == list(range(1, read_json(user.run_dir / "summary.json")["step"] + 1))
    assert re.findall(r"Submitted the (\w+)", user.log("slurm")) == ["judge", "rollout", "trainer"]
    assert (len(user.hub.requests), list(user.home.iterdir())) == (requests, [])
    token = token_file.read_text().strip().partition("=")[2].encode()
    files = [file for folder in (user.run_dir, snapshot) for file in folder.rglob("*") if file.is_file()]
    assert [file for file in files if token in file.read_bytes()] == []


@deploy
def test_a_learner_on_two_nodes_trains_through_a_time_limit_a_dead_node_and_a_cancel(controller, user):
    (user.project / "slow").touch()
    settings = [
        "train.nodes=2",
        "model.tuning=full",
        "rollout.replicas=2",
        "slurm.checkpoint_margin_seconds=1800",
    ]
    settings += [f"slurm.{role}.options=[--nodelist=node1]" for role in ("judge", "rollout")]
    cancel = user.launch("train.steps=100000", *settings, OMP_NUM_THREADS="1").stdout.split()[-3:]
    assert [role for _, role, _ in controller.jobs()] == ["judge", "rollout", "rollout-2", "trainer"]
    more_steps(user, controller)
    first = controller.job("trainer")
    assert "NodeList=node[1-2]" in controller.details(first)

    controller.run("scontrol", "update", f"job={first}", "TimeLimit=30")
    wait_for(lambda: controller.job("trainer") not in (None, first), PATIENCE)
    signalled_at = read_json(user.run_dir / "summary.json")["step"]
    more_steps(user, controller)

    second = controller.job("trainer")
    controller.run("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    wait_for(lambda: controller.job("trainer", "PENDING") == second, PATIENCE)
    controller.run("scontrol", "update", "nodename=node2", "state=resume")
    more_steps(user, controller)

    controller.run(*cancel)
    until_empty(controller)
    starts = [start["from_step"] for start in read_json(user.run_dir / "manifest.json")["starts"]]
    assert (len(starts), starts[:2]) == (3, [0, signalled_at])
    assert user.steps() == list(range(1, len(user.steps()) + 1))
    assert (user.run_dir / f"checkpoints/global_step_{len(user.steps())}").exists()
    assert re.findall(r"Submitted the (\w+)", user.log("slurm")) == ["trainer"]


@deploy
def test_a_learner_node_that_cannot_start_does_not_leave_the_trainer_waiting(controller, user):
    (user.project / "activate").write_text("[[ $SLURM_STEP_ID ]] && exit 1\n" + ACTIVATE)
    user.launch("train.nodes=2", "slurm.max_restarts=1")
    until_empty(controller)
    assert user.log("slurm").count("other nodes have ended") == 2


@deploy
def test_one_allocation_in_an_image_runs_the_snapshot_of_judgeloop(controller, user, tmp_path):
    """The stand-in for Apptainer records its options, and runs the command where it is."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/apptainer").write_text(APPTAINER)
    (tmp_path / "bin/apptainer").chmod(0o755)
    (user.project / "image.sif").touch()
    settings = ["slurm.one_allocation=true", "slurm.gpus=1", f"slurm.image={user.project}/image.sif"]
    user.launch(*settings, PATH=f"{tmp_path}/bin:{os.environ['PATH']}")
    assert [role for _, role, _ in controller.jobs()] == ["trainer"]
    (main,) = user.scratch.glob("launches/*/1/lib/judgeloop_trainer/service.py")
    main.write_text(main.read_text() + "\nlog.warning('This is the snapshot.')\n")
    until_empty(controller)
    assert (user.steps(), read_json(user.run_dir / "summary.json")["status"]) == ([1, 2, 3], "finished")
    assert "This is the snapshot." in user.log("trainer")
    _, check, job = ("\n" + (tmp_path / "bin/apptainer.calls").read_text()).split("\nexec\n")
    assert ("--nv" in check, "--nv" in job) == (False, True)
    assert all(f"--bind\n{folder}\n" in job for folder in (user.project, user.scratch))


@deploy
def test_a_run_without_a_judge_has_its_teacher_downloaded_and_asks_for_memory(controller, user, tiny_model):
    user.hub.add_model("lab/teacher", tiny_model)
    user.launch("algorithm={preset: distill, teacher: lab/teacher}", "data.val=null", "train.steps=1")
    asked = {role: controller.details(job) for job, role, _ in controller.jobs()}
    assert list(asked) == ["rollout", "trainer"]
    assert all(re.search(r"MinMemoryNode=\d+G", details) for details in asked.values())
    until_empty(controller)
    assert (user.steps(), list(user.home.iterdir())) == ([1], [])


@deploy
def test_a_supervised_run_is_one_job_which_starts_though_its_estimate_is_refused(controller, user):
    rows = [json.dumps({"prompt": f"Question {n}", "completion": "Yes."}) + "\n" for n in range(16)]
    (user.project / "train.jsonl").write_text("".join(rows))
    controller.run("scontrol", "update", "partition=gpu", "MaxMemPerNode=1000")
    try:
        printed = user.launch("algorithm.preset=sft", "data.val=null", "train.steps=1").stdout
    finally:
        controller.run("scontrol", "update", "partition=gpu", "MaxMemPerNode=0")
    assert "of main memory, which Slurm refuses" in printed
    assert [role for _, role, _ in controller.jobs()] == ["trainer"]
    until_empty(controller)
    assert user.steps() == [1]


@deploy
def test_each_task_has_a_judge_and_a_cancelled_trainer_takes_them_along(controller, user):
    (user.project / "slow").touch()
    sources = (
        f"[{{path: {user.project}/train.jsonl, task: task}}, {{path: {user.project}/val.jsonl, task: b c}}]"
    )
    tasks = yaml.safe_dump({"b c": VOWELS}, default_flow_style=True).strip()
    settings = [f"data.train={sources}", "data.val=null", f"judge.tasks={tasks}", "train.steps=100000"]
    cancel = user.launch(*settings, "slurm.judges={b c: {cpus: 1}}").stdout.split()[-3:]
    assert [role for _, role, _ in controller.jobs()] == ["judge", "judge-b-c", "rollout", "trainer"]
    more_steps(user, controller)
    controller.run(*cancel)
    until_empty(controller)
    assert read_json(user.run_dir / "manifest.json")["starts"][0]["grader_hashes"].keys() == {"task", "b c"}
    assert (user.run_dir / f"checkpoints/global_step_{len(user.steps())}").exists()
    assert "Submitted" not in user.log("slurm")


@deploy
def test_a_judge_and_a_rollout_job_each_start_vllm_from_the_one_download(controller, user):
    rubric = {"grader": "rubric", "criteria": ["It is polite."], "reasons": False}
    judge = {"backend": {"kind": "vllm", "model": "lab/tiny", "vllm": VLLM_CPU}, "tasks": {"task": rubric}}
    settings = {"judge": judge | {"max_output_tokens": 200}, "rollout": {"engine": "vllm", "vllm": VLLM_CPU}}
    user.launch(*(f"{key}={json.dumps(value)}" for key, value in settings.items()))
    requests = len(user.hub.requests)
    gpus = {role: "gres:gpu:1" in controller.details(job) for job, role, _ in controller.jobs()}
    assert gpus == {"judge": True, "rollout": True, "trainer": False}
    wait_for(lambda: not controller.jobs(), 3 * PATIENCE)
    assert (user.steps(), "Submitted" in user.log("slurm")) == ([1, 2, 3], False)
    assert (len(user.hub.requests), list(user.home.iterdir())) == (requests, [])


@deploy
@pytest.mark.parametrize("role", ["judge", "trainer"])
@pytest.mark.parametrize(("code", "restarts"), [(2, 0), (75, 2)])
def test_restarts_are_limited_and_skip_what_they_cannot_cure(controller, user, role, code, restarts):
    (user.project / "activate").write_text(
        f"[[ $SLURM_JOB_NAME == *-{role} ]] && {{ sleep 3; exit {code}; }}\n" + ACTIVATE
    )
    user.launch("slurm.max_restarts=2")
    until_empty(controller)
    assert re.findall(r"Submitted the (\w+)", user.log("slurm")) == [role] * restarts
    assert ("has used its 2 restarts" if restarts else "cannot cure") in user.log("slurm")


@deploy
def test_a_trainer_that_is_cancelled_in_the_queue_leaves_nothing(controller, user):
    user.launch("slurm.trainer.options=[--begin=now+1hour]")
    wait_for(lambda: controller.job("judge") and controller.job("rollout"))
    controller.run("scancel", controller.job("trainer", "PENDING"))
    until_empty(controller)
    assert user.log("slurm").count("There is no trainer any more") == 2


@deploy
def test_a_launch_that_cannot_work_submits_nothing(controller, user):
    for change, cause in {
        "slurm.rollout.partition=none": "would refuse the rollout job",
        "slurm.trainer.gpus=3": "would refuse",
        "slurm.setup=[module load cuda]": "Line 1 of slurm.setup failed",
        "slurm.setup=['PATH=/usr/bin:/bin']": "cannot run in the jobs' environment",
        "slurm.image=lost.sif": "apptainer pull",
        "slurm.scratch=/proc/scratch": "Set slurm.scratch",
        "data.train=lost.jsonl": "no data file",
        "model.name=lab/other": "Cannot load the model lab/other",
    }.items():
        result = user.launch(change, check=False)
        assert (result.returncode, cause in result.stderr) == (2, True), result.stderr
    assert "no $SCRATCH" in user.launch(check=False, SCRATCH="").stderr
    assert (controller.jobs(), list(user.scratch.glob("launches/*/*"))) == ([], [])


def test_only_jobs_that_run_a_model_get_gpus(tmp_path):
    def plan(*overrides):
        jobs = plan_jobs(load_recipe(Recipe, write_recipe(tmp_path, "lab/tiny"), overrides))
        return {job.role: (job.resources.gpus, job.resources.cpus) for job in jobs}

    own_vllm = "judge.tasks.big={grader: equivalence, backend: {kind: vllm, model: lab/big}}"
    assert plan("slurm.gpus=a100:1") == {
        "judge": (None, 2),
        "rollout": ("a100:1", 4),
        "trainer": ("a100:1", 4),
    }
    assert plan(own_vllm, "slurm.judges.big.gpus=4", "model.device=cpu", "rollout.url=host:1") == {
        "judge": (None, 2),
        "judge-big": ("4", 4),
        "trainer": (None, 4),
    }
    assert plan(own_vllm, "slurm.one_allocation=true") == {"trainer": ("3", 12)}
    assert plan(own_vllm, "slurm={one_allocation: true, gpus: 1}") == {"trainer": ("1", 12)}
    large = ["train.ranks_per_node=8", "rollout={engine: vllm, replicas: 2, vllm: {tensor_parallel: 4}}"]
    assert plan(*large, "train.nodes=3", "slurm.gpus=h100") == {
        "judge": (None, 2),
        "rollout": ("h100:4", 16),
        "rollout-2": ("h100:4", 16),
        "trainer": ("h100:8", 32),
    }
    jobs = plan_jobs(load_recipe(Recipe, tmp_path / "recipe.yaml", ["slurm.rollout.gpus=0"]))
    assert ["model.device=cuda" in job.command for job in jobs] == [False, False, True]
    for change, cause in {
        "slurm.time=12:00:00": "with its units",
        "slurm.time=5m": "as soon as it starts",
        "slurm.options=[--signal=TERM]": "decides --signal itself",
        "slurm.judges.other={}": "no task `other`",
        "slurm={one_allocation: true, judge: {cpus: 2}}": "there is one job",
    }.items():
        with pytest.raises(InputError, match=cause):
            plan(change)
    for change, cause in {
        "slurm.gpus=a100:4": "trainer job needs 8 GPUs on a node",
        "slurm={one_allocation: true, gpus: 4}": "needs 8 GPUs, and slurm.gpus has 4",
    }.items():
        with pytest.raises(InputError, match=cause):
            plan(*large, change)
    with pytest.raises(InputError, match="one_allocation is one node"):
        plan("slurm.one_allocation=true", "train.nodes=2")
