"""The keywords of `judgeloop.train` as a recipe."""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from judgeloop.python_api.functions import LIST_NAME, write_functions
from judgeloop.python_api.rows import holds_rows, write_rows
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe

_TASK = "reward"


@dataclass(frozen=True)
class _Input:
    """A file that was made of an object. It is written before its run's folder is known."""

    name: str


class Settings:
    """A recipe's file and the changes to it, some of which name files that were made of objects."""

    def __init__(self, file: Path | None, sections: Mapping[str, Any]) -> None:
        self._file = file
        self._sections = dict(sections)
        self._reward: dict[str, Any] | None = None
        self._launch_files: list[_Input] = []

    def set_run_dir(self, folder: Path) -> None:
        self._sections["run_dir"] = folder

    def set_model(self, model: Any) -> None:
        if model is not None:
            self._sections["model"] = {"name": model} if isinstance(model, str | os.PathLike) else model

    def set_rows(self, data: Any, val: Any, staged: Path) -> None:
        """Write the rows that are objects to files in `staged`."""
        is_section = isinstance(data, Mapping) and "path" not in data
        section = dict(data) if is_section else {} if data is None else {"train": data}
        if val is not None:
            section["val"] = val
        for split in section.keys() & {"train", "val"}:
            section[split] = _with_files(section[split], split, staged)
        if section:
            self._sections["data"] = section

    def set_reward(self, reward: Any, weights: Sequence[float] | None, staged: Path) -> None:
        """Write any functions to files in `staged`."""
        if reward is None or isinstance(reward, str | Mapping):
            if weights is not None:
                raise InputError("`reward_weights` go with a list of functions as `reward`.")
            if reward is not None:
                self._reward = {"grader": reward} if isinstance(reward, str) else dict(reward)
            return
        functions = list(reward) if isinstance(reward, list | tuple) else [reward]
        if weights is not None and len(weights) != len(functions):
            raise InputError(f"{len(functions)} reward functions need as many `reward_weights`.")
        code, pickled = write_functions(functions, staged)
        self._launch_files = [_Input(pickled.name)]
        self._reward = {
            "grader": "python",
            "file": _Input(code.name),
            "function": LIST_NAME,
            "weights": list(weights) if weights is not None else [],
            "mask_rejected": True,  # as TRL does with a sample for which each function returns None
        }

    def load(self, inputs: Path) -> Recipe:
        """Validate the recipe, with the files that were made of objects in the folder `inputs`."""
        layers = [_as_json(self._sections, inputs)]
        recipe = load_recipe(Recipe, self._file, layers)
        if self._reward is None:
            return recipe
        if len(recipe.environments) > 1:
            raise InputError("With several environments, give each one's grader in `judge`, not as `reward`.")
        if recipe.judge_addresses:
            raise InputError("`reward` needs a judge of its own. Unset judge.url and REWARD_URL.")
        task = next(iter(recipe.environments), _TASK)
        sources = {split: getattr(recipe.data, split) for split in ("train", "val")}
        routed = {
            split: [source.model_dump() | {"task": task} for source in sources[split]]
            for split in filter(sources.get, sources)
        }
        files = [*recipe.launch_files, *self._launch_files]
        rewarded = {"data": routed, "judge": {"tasks": {task: self._reward}}, "launch_files": files}
        # Clearing the task comes first, since a grader of the same name would pass its keys on.
        cleared = {"judge": {"tasks": {task: None}}}
        return load_recipe(Recipe, self._file, [*layers, cleared, _as_json(rewarded, inputs)])


def _with_files(value: Any, split: str, staged: Path) -> Any:
    """Return a source or a list of sources, with a file in place of any rows."""
    if holds_rows(value):
        return _Input(write_rows(value, split, staged).name)
    if isinstance(value, Mapping) and "path" in value:
        return {**value, "path": _with_files(value["path"], split, staged)}
    if isinstance(value, list | tuple):
        return [_with_files(source, split, staged) for source in value]
    return value


def _as_json(sections: Mapping[str, Any], inputs: Path) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, _Input):
            return str(inputs / value.name)
        if isinstance(value, os.PathLike):
            return str(Path(value).expanduser().absolute())
        if isinstance(value, Mapping):
            return dict(value)
        if hasattr(value, "tolist"):  # numpy's numbers
            return value.tolist()
        raise InputError(
            f"A recipe cannot hold a {type(value).__name__}. Give a model by its Hub id or folder, "
            "rows as a list of dictionaries or a Dataset, and functions as `reward`."
        )

    return dict(json.loads(json.dumps(sections, default=plain)))
