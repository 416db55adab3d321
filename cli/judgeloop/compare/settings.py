"""The settings in which runs differ, and which runs differ only in their seed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from judgeloop_store.run import documents

SEED, _PRESET = "train.seed", "algorithm.preset"
_PLACES = {"run_dir", "mirror", "discovery", "launch_files", "tracking", "slurm", "kubernetes", "hf_jobs"}
_PLACES |= {"trainer", "judge.url", "judge.cache", "rollout.url"}
_OF_A_MACHINE = {"host", "http_port", "grpc_port", "gpu_memory_share"}
"""Neither these keys nor the `_PLACES` change what a run learns."""

Settings = dict[str, Any]


def differing_settings(folders: Sequence[str]) -> dict[str, Settings]:
    """Return each run's values of the keys in which the runs' recipes are not all alike."""
    runs = {folder: _read(Path(folder)) for folder in folders}
    keys = [key for key in dict.fromkeys(key for run in runs.values() for key in run) if _varies(runs, key)]
    if _PRESET in keys:
        keys = [key for key in keys if key == _PRESET or not _follows_preset(runs, key)]
    return {folder: {key: run.get(key) for key in keys} for folder, run in runs.items()}


def seed_groups(settings: Mapping[str, Settings]) -> list[list[str]]:
    """Group the runs that differ in nothing but their seed. It is empty if no two do."""
    groups: dict[str, list[str]] = {}
    for folder, own in settings.items():
        groups.setdefault(json.dumps(without_seed(own)), []).append(folder)
    seeds = ({settings[folder].get(SEED) for folder in group} for group in groups.values())
    return list(groups.values()) if any(len(each) > 1 for each in seeds) else []


def without_seed(settings: Settings) -> Settings:
    return {key: value for key, value in settings.items() if key != SEED}


def _read(folder: Path) -> Settings:
    recipe = documents.read_recipe(folder)
    settings = dict(_leaves(recipe, "", f"{recipe.get('run_dir') or folder.resolve()}/"))
    # Two files can have one name, and one file is edited between runs.
    if digest := (documents.read_manifest(folder) or {}).get("settings", {}).get("algorithm.file_hash"):
        settings["algorithm.file"] = f"{settings.get('algorithm.file')}@{digest[:6]}"
    return settings


def _leaves(value: Any, key: str, own_folder: str) -> Iterator[tuple[str, Any]]:
    """Flatten a recipe. A launcher gives each run its own copy of a Python file, so only its name counts."""
    name = key.rpartition(".")[2]
    if key in _PLACES or name in _OF_A_MACHINE:
        return
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        for number, item in enumerate(value):
            yield from _leaves(item, f"{key}.{number}" if len(value) > 1 else key, own_folder)
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from _leaves(item, f"{key}.{inner}" if key else inner, own_folder)
    elif isinstance(value, str):
        yield key, Path(value).name if name == "file" else value.removeprefix(own_folder)
    else:
        yield key, value


def _varies(runs: Mapping[str, Settings], key: str) -> bool:
    return len({json.dumps(run.get(key)) for run in runs.values()}) > 1


def _follows_preset(runs: Mapping[str, Settings], key: str) -> bool:
    """Tell whether this is a key of the algorithm that each run has at its preset's own value."""
    from judgeloop_common.recipe.algorithm import AlgorithmConfig

    section, _, name = key.partition(".")
    if section != "algorithm":
        return False
    try:
        presets = [AlgorithmConfig.model_validate({"preset": run.get(_PRESET)}) for run in runs.values()]
    except ValueError:  # such a preset needs more keys
        return False
    own = [dict(_leaves(preset.model_dump(mode="json"), "", "/")).get(name) for preset in presets]
    return own == [run.get(key) for run in runs.values()]
