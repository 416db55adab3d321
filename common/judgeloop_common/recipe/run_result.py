"""Lets `model.name` be a finished run's folder, so that one stage of training starts from another.

The store lies above this package, so the few names of a run's files that are needed stand here too.
"""

from pathlib import Path
from typing import Any

import yaml

_MANIFEST, _RECIPE, _ADAPTER, _MODEL = "manifest.json", "recipe.yaml", "adapter", "model"


def is_run_folder(name: str) -> bool:
    return (
        Path(name).is_absolute() and (Path(name) / _MANIFEST).is_file() and (Path(name) / _RECIPE).is_file()
    )


def settings_from_run(run: Path, own: dict[str, Any]) -> dict[str, Any]:
    """Return the `model` section `own` with this run's result as its weights. Raises ValueError."""
    if (run / _MODEL).is_dir():
        return own | {"name": str(run / _MODEL)}
    if not (run / _ADAPTER).is_dir():
        raise ValueError(f"the run in {run} has not finished, so it has no result to start from. Resume it.")
    if own.get("adapter") or own.get("tuning") == "full":
        raise ValueError(
            f"the result of {run} is an adapter. For `tuning: full` or another `adapter`, fold it in first "
            f"with `judgeloop merge {run} --out MODEL`, and name that folder."
        )
    try:
        trained = yaml.safe_load((run / _RECIPE).read_bytes())["model"]
        inherited = {"quantization": trained.get("quantization")}
        if trained.get("tokenizer") or trained.get("chat_template"):  # the result has its own copy of both
            inherited["tokenizer"] = str(run / _ADAPTER)
        weights = {"name": trained["name"], "adapter": run / _ADAPTER}
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{run / _RECIPE} does not say which model was trained. Restore it.") from None
    return inherited | {key: value for key, value in own.items() if value is not None} | weights
