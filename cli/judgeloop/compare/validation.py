"""Ranks runs by how they did on their validation rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgeloop.compare.comparable import refuse_unlike_validations
from judgeloop_common.errors import InputError
from judgeloop_store.run import totals
from judgeloop_store.run.reader import RunReader


@dataclass(frozen=True)
class ValidationResult:
    """One run's validation at the step where runs are ranked. All figures are None if it has none there."""

    run: str
    measure: str | None = None
    """This is `reward`, or for a run without a judge `loss` or `teacher KL`, of which less is better."""
    step: int | None = None
    value: float | None = None
    best_step: int | None = None
    best: float | None = None

    def encode(self) -> dict[str, Any]:
        """Return this result as `compare --json` prints it. The keys are a stored format."""
        return {
            "run": self.run,
            "measure": self.measure,
            "step": self.step,
            "value": self.value,
            "best_step": self.best_step,
            "best": self.best,
        }


def rank_by_validation(folders: Sequence[Path], step: int | None) -> list[ValidationResult]:
    """Order the runs, best first, by the validation at `step`, or else by the last of each finished run.

    A run's best validation is only shown: to rank by it would favour the noisiest run.
    """
    ranked, unranked = [], []
    for folder in folders:
        reader = RunReader(folder)
        if not reader.manifest:
            raise InputError(f"{folder} is not the folder of a run.")
        lines = {line["step"]: line for line in reader.validations if line["step"] >= reader.fork_step}
        at = step or (reader.summary["step"] if reader.summary.get("status") == "finished" else None)
        if at not in lines or (score := totals.validation_score(lines[at])) is None:
            unranked.append(ValidationResult(str(folder)))
            continue
        best = totals.best_step((lines[each] for each in lines if each <= at), reader.fork_step) or at
        measure, value = totals.headline(lines[at])
        result = ValidationResult(str(folder), measure, at, value, best, totals.headline(lines[best])[1])
        ranked.append((score, result))
    if not ranked:
        which = f"at step {step}" if step else "at its end"
        raise InputError(
            f"No run has a validation {which}. It takes data.val, and a step that train.val_every reaches."
        )
    results = [result for _, result in sorted(ranked, key=lambda pair: -pair[0])]
    if len(measures := {str(result.measure) for result in results}) > 1:
        raise InputError(f"These runs are validated by {' and by '.join(sorted(measures))}. Rank them apart.")
    refuse_unlike_validations(
        {Path(each.run): each.step or 0 for each in results}, by_reward="reward" in measures
    )
    return [*results, *unranked]
