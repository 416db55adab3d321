"""What a fork's manifest records of its parent, so that the fork can do without the parent's folder."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from judgeloop_common.errors import InputError
from judgeloop_common.model.weight_files import model_hash
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.algorithm import AlgorithmConfig
from judgeloop_common.user_code.imports import code_hash
from judgeloop_store.run.jsonl import Record

SHARED_SETTINGS = (
    *("model.tuning", "model.lora.", "model.quantization"),
    *("train.seed", "train.prompts_per_step", "train.val_samples", "train.val_temperature"),
)
"""With other values a fork would not have its parent's weights, next rows or first validation."""
LEARNING_SETTINGS = (
    *("algorithm.", "rollout.temperature", "rollout.top_p", "rollout.max_new_tokens", "model.dtype"),
    *("train.optimizer", "train.weight_decay", "train.max_grad_norm", "train.micro_batch_tokens"),
)
"""These decide what is learnt from a logged step. Its learning rate is in the log."""


@dataclass(frozen=True)
class DataPosition:
    """How far into the order of the data a run was when it took its first step."""

    drawn: int = 0
    """The number of rows that earlier steps have used."""
    passed_over: list[int] = field(default_factory=list)
    """The places of the rows that come first. Under dynamic sampling a step draws its replacements after
    later steps have drawn their rows, so the parent's steps up to the fork may have left such gaps."""

    def place(self, number: int) -> int:
        """Return the place in the data's order of the row that is drawn after `number` others."""
        gap = number - self.drawn
        return self.passed_over[gap] if 0 <= gap < len(self.passed_over) else number


@dataclass(frozen=True)
class Origin:
    """The point at which a fork left its parent."""

    run: Path
    step: int
    first_start: str
    """The digest of the parent's first start, by which it is known wherever it has moved."""
    settings: dict[str, Any]
    """Those of the parent's settings and hashes that the fork must share."""
    position: DataPosition
    learning: dict[int, dict[str, Any]]
    """The parent's `LEARNING_SETTINGS`, by the last step for which they held. A resume may change some."""

    @classmethod
    def of(cls, manifest: Mapping[str, Any] | None) -> Self | None:
        """Return the origin of the run with this manifest, or None if it is no fork."""
        if not manifest or "fork" not in manifest:
            return None
        inherited = manifest["inherited"]
        return cls(
            run=Path(manifest["fork"]["run"]),
            step=manifest["fork"]["step"],
            first_start=inherited["first_start"],
            settings=inherited["settings"],
            position=DataPosition(inherited["rows_drawn"], inherited["rows_passed_over"]),
            learning={int(step): settings for step, settings in inherited["learning"].items()},
        )

    def encode(self) -> Record:
        """Return the keys that a fork's manifest has beyond any other's."""
        return {
            "fork": {"run": str(self.run), "step": self.step},
            "inherited": {
                "first_start": self.first_start,
                "settings": self.settings,
                "rows_drawn": self.position.drawn,
                "rows_passed_over": self.position.passed_over,
                "learning": {str(step): settings for step, settings in self.learning.items()},
            },
        }

    def recipe_of_step(self, step: int, recipe: Recipe) -> Recipe:
        """Return the fork's recipe with the settings under which the parent learnt from this step."""
        sections: dict[str, dict[str, Any]] = {}
        for key, value in self.learning[min(last for last in self.learning if last >= step)].items():
            section, _, name = key.partition(".")
            sections.setdefault(section, {})[name] = value
        algorithm = sections.pop("algorithm")
        algorithm["overlong_shaping"] = json.loads(algorithm["overlong_shaping"])
        for key, is_same in (("file", _is_same_file), ("teacher", _is_same_model)):
            if expected := algorithm.pop(f"{key}_hash", None):
                candidates = filter(
                    None, (algorithm[key], getattr(recipe.algorithm, key))
                )  # it may have moved
                found = next((each for each in candidates if is_same(each, expected)), None)
                if found is None:
                    raise InputError(
                        f"Rebuilding step {step} of {self.run} needs its algorithm.{key} as it was then, and "
                        f"{algorithm[key]} has changed or gone. Restore it, or fork at a checkpoint."
                    )
                algorithm[key] = found
        changed = {name: getattr(recipe, name).model_copy(update=keys) for name, keys in sections.items()}
        return recipe.model_copy(update={**changed, "algorithm": AlgorithmConfig.model_validate(algorithm)})


def _is_same_file(file: str | Path, expected: str) -> bool:
    return Path(file).is_file() and code_hash(Path(file), "algorithm").startswith(expected)


def _is_same_model(name: str, expected: str) -> bool:
    """A Hub model that this machine has yet to fetch is taken on trust."""
    found = model_hash(name)
    return found == expected or (found is None and not Path(name).is_absolute())
