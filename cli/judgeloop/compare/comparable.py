"""Whether runs' rewards measure the same thing: the same graders, on the same data."""

import json
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_store.records import Group
from judgeloop_store.run.reader import RunReader
from judgeloop_store.run.rollout_log import RolloutLog

_TOKENIZATION = ("model.name", "model.tokenizer", "model.chat_template")
_VALIDATION = ("train.val_samples", "train.val_temperature")
_ADVICE = "To compare their models, run `infer --model RUN` and `eval` on each with one recipe."


def refuse_unlike_runs(folders: Sequence[Path], step: int) -> None:
    """Raise unless the runs' rewards up to `step` can be ranked."""
    runs = [_RewardConditions(run, step) for run in map(RunReader, folders) if run.manifest.get("starts")]
    for first, second in combinations(runs, 2):
        differences = [*_grader_differences(first, second), *_training_differences(first, second)]
        _refuse(first, second, [*differences, *_validation_differences(first, second)])


def refuse_unlike_validations(steps: Mapping[Path, int], *, by_reward: bool) -> None:
    """Raise unless each run's validation at its step can be ranked. Their training rows may differ."""
    runs = [_RewardConditions(RunReader(folder), max(step, 1)) for folder, step in steps.items()]
    for first, second in combinations(runs, 2):
        differences = list(_validation_differences(first, second))
        if first.settings.get("data_hash.val") != second.settings.get("data_hash.val") and not differences:
            if not by_reward:
                differences.append(
                    "Their validation rows are other tokens, whose losses say nothing together."
                )
            elif first.rows_validated != second.rows_validated:
                differences.append("They were validated on different data.")
        if not by_reward and first.settings.get("algorithm.teacher") != second.settings.get(
            "algorithm.teacher"
        ):
            differences.append("They have different teachers.")
        _refuse(first, second, [*_grader_differences(first, second), *differences])


def _refuse(first: "_RewardConditions", second: "_RewardConditions", differences: Sequence[str]) -> None:
    if differences:
        listed = "".join(f"\n  {difference}" for difference in differences)
        raise InputError(f"{first.folder} and {second.folder} cannot be ranked:{listed}\n{_ADVICE}")


class _RewardConditions:
    """What a run's rewards up to `step` depend on."""

    def __init__(self, run: RunReader, step: int) -> None:
        self.folder, self._run, self._step = run.path, run, step
        manifest = run.manifest
        self._starts = [start for start in manifest["starts"] if start["from_step"] < step]
        data = self._starts[-1].get("data_hashes", {})
        self.settings = manifest.get("settings", {}) | {f"data_hash.{split}": data[split] for split in data}

    @property
    def graders(self) -> dict[str, str]:
        """The hash of each task's grader and of each environment."""
        if any(start.get("corrections") for start in self._starts):
            raise InputError(
                f"{self.folder} cannot be ranked at step {self._step}: it resumed under a release that "
                f"corrected its grader or its prompts, so its rewards are of two kinds. {_ADVICE}"
            )
        # Otherwise a grader can change only while nothing is stored, so the last one gave every reward.
        return dict(self._starts[-1]["grader_hashes"])

    @property
    def tokenization(self) -> list[Any]:
        return [*map(self.settings.get, _TOKENIZATION), self._run.chat_template_args]

    @cached_property
    def rows_drawn(self) -> dict[int, int]:
        """A hash of each logged group's row, by its place in the order of the data."""
        steps = [step for step in self._run.logged_steps("train") if step <= self._step]
        logs = (RolloutLog.read(self._run.log_path("train", step)) for step in steps)
        return {group.id: _row_hash(group) for log in logs for group in log.groups.values()}

    @cached_property
    def rows_validated(self) -> set[int]:
        """A hash of each row in the validation at `step`."""
        return set(map(_row_hash, RolloutLog.read(self._run.log_path("val", self._step)).groups.values()))


def _row_hash(group: Group) -> int:
    row = [group.prompt, group.reference, group.extra, [image.name for image in group.images]]
    return hash(json.dumps(row, sort_keys=True))


def _grader_differences(first: _RewardConditions, second: _RewardConditions) -> Iterator[str]:
    ours, theirs = first.graders, second.graders
    if changed := [f"`{name}`" for name in ours if theirs.get(name, ours[name]) != ours[name]]:
        yield f"They differ in the grader, the judge model or the environment of {', '.join(changed)}."
    elif set(ours.values()) != set(theirs.values()):
        yield f"They have different graders: of {', '.join(ours)}, and of {', '.join(theirs)}."


def _training_differences(first: _RewardConditions, second: _RewardConditions) -> Iterator[str]:
    """A data hash covers the tokens too, so runs of two models are told apart by the rows in their logs."""
    if first.settings.get("data_hash.train") != second.settings.get("data_hash.train"):
        if first.tokenization == second.tokenization:
            yield "They were trained on different data."
        elif not _drew_the_same_rows(first, second):
            yield "Their logs do not show the same rows. Two models need the same data and train.seed."


def _validation_differences(first: _RewardConditions, second: _RewardConditions) -> Iterator[str]:
    def differs(key: str) -> bool:
        return bool(first.settings.get(key) != second.settings.get(key))

    if first.settings.get("data_hash.val") and second.settings.get("data_hash.val"):
        if first.tokenization == second.tokenization and differs("data_hash.val"):
            yield "They were validated on different data."
        for key in filter(differs, _VALIDATION):
            yield f"Their {key} is {first.settings.get(key)} and {second.settings.get(key)}."


def _drew_the_same_rows(first: _RewardConditions, second: _RewardConditions) -> bool:
    shared = first.rows_drawn.keys() & second.rows_drawn.keys()
    return bool(shared) and all(first.rows_drawn[place] == second.rows_drawn[place] for place in shared)
