import subprocess
from contextlib import suppress

import psutil
import pytest

from tests.support.runs import read_lines, write_recipe
from tests.support.services import COMMAND, wait_for

DEADLINE = 300
"""For a run to take its next step after a fault, the start of a process on a busy machine included."""


class Cluster:
    """The three services as processes that find each other in a folder. It plays the launcher."""

    def __init__(self, folder, model, **sections):
        self.folder, self.run_dir = folder, folder / "run"
        sections["rollout"] = {"adapter_dir": "adapters", "stall_seconds": 10} | sections.get("rollout", {})
        # About half of a random policy's samples meet this rule, so few groups are flat.
        judge = {"tasks": {"task": {"grader": "regex", "pattern": "w[0-9]", "min_matches": 3}}}
        self.recipe = write_recipe(folder, model, rows=7, judge=judge, **sections)
        self.processes, self.causes = {}, []
        self.trainer_overrides = []

    def start(self, name):
        command = [
            *COMMAND,
            "serve",
            name,
            self.recipe,
            f"discovery={self.folder}/found",
            f"{name}.http_port=0",
        ]
        with (self.folder / f"{name}.log").open("w") as log:
            extra = self.trainer_overrides if name == "trainer" else []
            self.processes[name] = subprocess.Popen([*command, *extra], stdout=log, stderr=log)

    def tend(self):
        """Start what is not running. A trainer that ended by itself must have named a cause that can pass."""
        for name in ("judge", "rollout", "trainer"):
            code = self.processes[name].poll() if name in self.processes else -9
            if code not in (None, -9):
                log = (self.folder / f"{name}.log").read_text()
                assert (name, code, "\nerror: " in log) == ("trainer", 75, True), log
                self.causes.append(log.rpartition("\nerror: ")[2].strip())
            if code is not None:
                self.start(name)

    @property
    def step(self):
        with suppress(FileNotFoundError):
            return (self.run_dir / "metrics.jsonl").read_bytes().count(b"\n")
        return 0

    def advance(self, steps):
        goal = self.step + steps
        wait_for(lambda: self.tend() or self.step >= goal, DEADLINE)

    def finish(self, *overrides):
        """Run the trainer to its end, and return the lines of metrics.jsonl."""
        if "trainer" in self.processes:
            self.processes["trainer"].terminate()
            self.processes["trainer"].wait(DEADLINE)
        self.trainer_overrides += overrides
        self.start("trainer")
        assert self.processes["trainer"].wait(DEADLINE) == 0, (self.folder / "trainer.log").read_text()
        return read_lines(self.run_dir / "metrics.jsonl")

    def find(self, target):
        owner = {"learner": "trainer", "vllm": "rollout", "vllm api": "rollout"}.get(target, target)
        process = psutil.Process(self.processes[owner].pid)
        if target == owner:
            return process
        family = process.children(recursive=True)
        if owner == "rollout":
            core = next(member for member in family if "EngineCore" in member.name())
            return core if target == "vllm" else core.parent()
        return family[-1]  # below its guard

    def close(self):
        family = []
        for process in self.processes.values():
            with suppress(psutil.NoSuchProcess):
                family += psutil.Process(process.pid).children(recursive=True)
            process.kill()
            process.wait()
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@pytest.fixture
def cluster(tmp_path, tiny_model):
    made = []

    def make(**sections):
        folder = tmp_path / f"cluster-{len(made)}"
        folder.mkdir()
        made.append(Cluster(folder, tiny_model, **sections))
        return made[-1]

    yield make
    for each in made:
        each.close()
