"""A run's models are known by their content, so they may move, but not change."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.model.weight_files import adapter_hash, model_folder, model_hash
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.algorithm import AlgorithmConfig
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.recipe.tasks import PythonTask, leaves
from judgeloop_common.user_code.imports import code_hash
from judgeloop_store.run.differences import changed_grader_keys

POLICY_KEYS = ("model.name", "model.adapter")


def policy_identity(recipe: Recipe) -> dict[str, str]:
    """Return the manifest's settings for the base model and first adapter, if they are on this machine."""
    model = recipe.model
    snapshot = None if Path(model.name).is_dir() else model_folder(model.name)
    found = {
        "weights_hash.model.name": model_hash(model.name),
        "weights_hash.model.adapter": adapter_hash(model.adapter) if model.adapter else None,
        "hub_revision": snapshot.name if snapshot else None,
    }
    return {key: value for key, value in found.items() if value}


def algorithm_identity(algorithm: AlgorithmConfig, *, with_weights: bool) -> dict[str, str | None]:
    """Return the manifest's settings for the user's file, and for the teacher if it is on this machine."""
    found = {"algorithm.file_hash": code_hash(algorithm.file, "algorithm")[:16] if algorithm.file else None}
    if not algorithm.teacher:
        found["algorithm.teacher_hash"] = None
    elif with_weights and (weights := model_hash(algorithm.teacher)):
        found["algorithm.teacher_hash"] = weights
    return found


def policy_changes(stored: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Return a line for the base model and one for the first adapter, if it is not the run's."""
    lines = []
    for key in POLICY_KEYS:
        before, after = stored.get(key), now[key]
        hashes = stored.get(f"weights_hash.{key}"), now.get(f"weights_hash.{key}")
        if not all(hashes):
            if before != after and not _has_moved(before, after):
                lines.append(f"{key}: {before} -> {after}")
        elif hashes[0] != hashes[1]:
            line = f"{key}: {after} has other weights or another config than the run began with"
            if key == "model.name" and before == after and (revision := stored.get("hub_revision")):
                line += f". Give the folder that `hf download {before} --revision {revision}` prints"
            lines.append(line if before == after else f"{line} in {before}")
    return lines


def other_base(stored: Mapping[str, Any], name: str) -> str | None:
    """Say how the model `name` differs from the base of the run with these manifest settings, if it does.

    A run of an earlier release has no hash of its base, and any model passes for it.
    """
    if not (expected := stored.get("weights_hash.model.name")):
        return None
    if not Path(name).is_dir():
        _download_latest(name)
    if model_hash(name) in (expected, None):  # the loader says why a model cannot be read
        return None
    difference = f"{name} has other weights or another config than the run was trained on."
    if revision := stored.get("hub_revision"):
        difference += f" `hf download {stored['model.name']} --revision {revision}` fetches the run's base."
    return difference


def _download_latest(hub_id: str) -> None:
    """Fetch what loading this id would fetch, since the Hub may have other weights under it by now."""
    from huggingface_hub import snapshot_download

    with suppress(Exception):  # the loader falls back to the cache too, or says what is wrong
        snapshot_download(hub_id, allow_patterns=["config.json", "model*.safetensors*"])


def _has_moved(before: str | None, after: str | None) -> bool:
    """Guess without a hash, as for an earlier release's run: a folder is gone, and its name is given.

    A launcher that carries the folder puts a number before that name.
    """
    if not (before and after):
        return False
    has_same_name = re.fullmatch(rf"(\d+-)?{re.escape(Path(before).name)}", Path(after).name) is not None
    return Path(before).is_absolute() and not Path(before).exists() and has_same_name


def judge_identity(recipe: Recipe, tasks: Iterable[str]) -> dict[str, str]:
    """Return the manifest's settings for the tasks whose judge model is a folder.

    Such a folder is one that earlier hashes knew by its path. Each setting covers all of the task that its
    recipe does not show: the weights, and any Python beside them.
    """
    found = {}
    for name in set(tasks) & recipe.judge.tasks.keys():
        graders = list(leaves(recipe.judge.tasks[name], recipe.judge.backend))
        weights = [
            model_hash(backend.model) if Path(backend.model).is_dir() else None
            for grader, backend in graders
            if grader.asks_model and backend and not isinstance(backend, OpenAIBackend)
        ]
        if any(weights):
            with suppress(InputError):
                code = [code_hash(each.file, "grader") for each, _ in graders if isinstance(each, PythonTask)]
                found[f"judge_hash.{name}"] = hashlib.sha256(repr([weights, code]).encode()).hexdigest()[:16]
    return found


def moved_judges(recipe: Recipe, stored: Mapping[str, Any], now: Mapping[str, Any]) -> set[str]:
    """Return the grader hashes that may differ because only the path of their judge's model has changed."""
    moved = set()
    for key in now:
        if key.startswith("judge_hash.") and stored.get(key) == now[key]:
            changed = changed_grader_keys(recipe, task := key.removeprefix("judge_hash."))
            if changed and all(each.endswith("backend.model") for each in changed):
                moved.add(f"grader_hash.{task}")
    return moved
