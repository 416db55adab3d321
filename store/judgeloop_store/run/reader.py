"""The reader of a run folder, for the page and for every command. It needs no numpy."""

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from judgeloop_common.errors import InputError, summarize
from judgeloop_store.dotted_keys import value_at
from judgeloop_store.run import documents, layout, totals
from judgeloop_store.run.jsonl import Record
from judgeloop_store.run.lock import is_held

if TYPE_CHECKING:
    from judgeloop_common.recipe.model import ModelConfig

SampleKey = tuple[int, int, int]
"""A training sample is known by its step, its group's id and its index."""

_LOG_KINDS = {"train": "step", "val": "val"}


class RunReader:
    """A run as its folder shows it: running, finished or crashed, with any file absent or torn.

    Each file is read once, when it is first needed. A damaged one raises an `InputError` that names it.
    Nothing is ever written, so a reader is safe beside the trainer, whose `RunFolder` does the writing.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = documents.read_manifest(path) or {}  # first, since it refuses a newer format
        self.fork_step = documents.fork_step(self.manifest)
        """The steps up to this one are the parent's. It is 0 if the run is no fork."""

    @cached_property
    def summary(self) -> Record:
        return documents.read_summary(self.path)

    @cached_property
    def steps(self) -> list[Record]:
        """The metrics of each training step, in order."""
        return self._lines(layout.METRICS, "reward_mean", "samples", "compute_seconds", "idle_seconds")

    @cached_property
    def validations(self) -> list[Record]:
        """The metrics of each validation, in order."""
        lines = self._lines(layout.VALIDATION, "reward_mean", "samples")
        latest = {line["step"]: line for line in lines}  # a resume repeats one that had no reward
        return [latest[step] for step in sorted(latest)]

    def rewards(self, split: str) -> dict[int, float]:
        """Return the mean reward by step, for "train" or "val". A step without a verdict is left out.

        So are the steps and validations of a fork's parent, whose reward may be another.
        """
        name = layout.METRICS if split == "train" else layout.VALIDATION
        scored = [line for line in self._lines(name, "reward_mean") if line["reward_mean"] is not None]
        with documents.explaining_damage(self.path / name):
            rewards = {int(line["step"]): float(line["reward_mean"]) for line in scored}
        first = self.fork_step + 1 if split == "train" else self.fork_step
        return {step: rewards[step] for step in sorted(rewards) if step >= first}

    def scored_validations(self) -> dict[int, Record]:
        """Return the run's own validations that can be ranked, by step."""
        lines = [
            line for line in self._lines(layout.VALIDATION, "reward_mean") if line["step"] >= self.fork_step
        ]
        return {line["step"]: line for line in lines if totals.validation_score(line) is not None}

    @cached_property
    def alarms(self) -> list[Record]:
        return self._lines(layout.ALARMS, "kind", "message", "samples")

    @cached_property
    def alarmed(self) -> dict[SampleKey, list[str]]:
        """The kinds of alarm that name each sample."""
        kinds: dict[SampleKey, list[str]] = {}
        for alarm in self.alarms:
            for sample in alarm["samples"]:
                kinds.setdefault(_sample_key(sample), []).append(alarm["kind"])
        return kinds

    @cached_property
    def second_opinions(self) -> dict[SampleKey, Record]:
        """What the second judge said of each sample that it was asked about."""
        lines = self._lines(layout.SECOND_OPINIONS, "group", "index", "score")
        return {_sample_key(line): line for line in lines}

    def setting(self, key: str) -> Any:
        """Return the value of a dotted key in the run's recipe, or None."""
        return value_at(self._recipe, key.split("."))

    @cached_property
    def model(self) -> "ModelConfig":
        """The `model` section that the run was trained with."""
        # Each request of the live page starts a process, which would pay for importing the schema.
        from judgeloop_common.recipe.model import ModelConfig

        try:
            return ModelConfig.model_validate(self.setting("model") or {})
        except ValueError as error:
            raise InputError(
                f"{self.path / layout.RECIPE} does not say which model was trained: {summarize(error)}"
            ) from None

    @property
    def chat_template_args(self) -> dict[str, Any]:
        """The variables that the run gave its chat template."""
        return dict(self.setting("data.chat_template_args") or {})

    def log_path(self, split: str, step: int) -> Path:
        """Return the path of a rollout log. `split` is "train" or "val"."""
        return self.path / layout.log_name(_LOG_KINDS[split], step)

    def logged_steps(self, split: str) -> list[int]:
        """Return the steps that have a rollout log of this split, in order.

        The training logs that a fork has copied to rebuild its first weights are the parent's, and left out.
        """
        steps = layout.logged_steps(self.path, _LOG_KINDS[split])
        return [step for step in steps if split == "val" or step > self.fork_step]

    def has_trainer(self) -> bool:
        """Return whether a trainer holds the folder's lock. It is also true if the disk cannot tell."""
        return is_held(self.path)

    def has_started_again(self) -> bool:
        """Return whether the summary is out of date: a trainer rewrites it only after its start-up."""
        try:
            announced = (self.path / layout.TRAINER_ANNOUNCEMENT).stat().st_mtime
            return announced > (self.path / layout.SUMMARY).stat().st_mtime and self.has_trainer()
        except OSError:
            return False

    @cached_property
    def _recipe(self) -> Record:
        return documents.read_recipe(self.path)

    def _lines(self, name: str, *required_keys: str) -> list[Record]:
        with documents.explaining_damage(self.path / name):
            lines = documents.read_records(self.path, name)
            for line in lines:
                if missing := [key for key in ("step", *required_keys) if key not in line]:
                    raise KeyError(missing[0])
        return lines


def _sample_key(record: Record) -> SampleKey:
    return record["step"], record["group"], record["index"]
