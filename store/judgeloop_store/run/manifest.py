"""manifest.json: what a run must keep the same, and a record of each time that it started."""

import hashlib
import importlib.metadata
import importlib.util
import json
import logging
import platform
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from judgeloop_common.corrections import ContentHash
from judgeloop_common.errors import InputError
from judgeloop_common.packages import PACKAGES
from judgeloop_common.recipe import Recipe, dump_recipe
from judgeloop_common.v1.judge_pb2 import TaskInfo
from judgeloop_store.dotted_keys import flatten
from judgeloop_store.run import differences, documents, finished, layout, model_identity, versions
from judgeloop_store.run.log_records import last_committed_step
from judgeloop_store.run.origin import SHARED_SETTINGS, Origin
from judgeloop_store.run.stored_secrets import remove_stored_secrets, start_digest

if TYPE_CHECKING:
    from judgeloop_store.data import Dataset

log = logging.getLogger(__name__)

# With other values, the logged samples or the checkpoint would no longer belong to the run.
_FIXED = (
    *("model.tuning", "model.lora.", "model.quantization", "algorithm."),
    *("rollout.max_new_tokens", "rollout.temperature", "rollout.top_p", "rollout.stop"),
    *(
        "train.seed",
        "train.prompts_per_step",
        "train.group_size",
        "train.val_samples",
        "train.val_temperature",
    ),
)
_FREE = ("algorithm.preset", "algorithm.max_sampling_batches", "algorithm.file", "algorithm.teacher")
"""The last two may move, since their hashes are among the settings."""
_UNUSED_FEATURES: dict[str, Any] = {
    "algorithm.file_hash": None,
    "algorithm.teacher_hash": None,
    "rollout.stop": [],
}
"""A manifest without one of these keys is of a run that did without the feature."""
_LIBRARIES = ("judgeloop", "torch", "transformers", "peft", "tokenizers", "bitsandbytes", "vllm")

Hashes = Mapping[str, ContentHash | str | None]


def refuse_changes(
    recipe: Recipe, data: Hashes | None = None, graders: Hashes | None = None, total_steps: int | None = None
) -> None:
    """Raise if the run in `recipe.run_dir` cannot go on under this recipe, and what else is given.

    `data` holds the digests of "train" and "val", and `graders` the grader hash of each task in use. The
    policy is compared along with the data, since loading that has fetched a Hub model's latest revision.
    """
    folder = recipe.run_dir
    manifest = documents.read_manifest(folder)
    if manifest is None:
        _refuse_used_folder(recipe)
    elif not has_begun(folder):
        if origin := Origin.of(manifest):
            _require_same_origin(recipe, origin)
            refuse_misfit(recipe, origin.settings, data, total_steps)
    else:
        _require_same_origin(recipe, Origin.of(manifest))
        stored, now = manifest["settings"], _settings(recipe, data, graders)
        changes = _changes(_UNUSED_FEATURES | stored, now)
        if changes.pop("algorithm.file_hash", None):
            _refuse_other_file(recipe, manifest)
        if "algorithm.teacher_hash" in changes:
            changes["algorithm.teacher_hash"] = (
                f"algorithm.teacher: {recipe.algorithm.teacher} is not the teacher that the run began with"
            )
        refused = model_identity.policy_changes(stored, now) if data is not None else []
        refused += [text for key, text in changes.items() if key.startswith(_FIXED) and key not in _FREE]
        refused += _changed_content(recipe, stored, now, corrected=_corrections(stored, data, graders).keys())
        if refused:
            raise InputError(
                f"The run in {folder} cannot go on, because what it has stored depends on what changed:"
                + "".join(f"\n  {text}" for text in dict.fromkeys(refused))
                + "\nUndo that, or set another run_dir. A `fork` can go on under another reward or algorithm."
            )
        if total_steps := total_steps or recipe.train.steps:
            finished.refuse_idle_changes(recipe, changes, total_steps)


def _refuse_other_file(recipe: Recipe, manifest: Mapping[str, Any]) -> None:
    """Raise unless no step has been learnt from yet, so that a file that failed at once can be mended."""
    folder = recipe.run_dir
    if (step := max(last_committed_step(folder), len(documents.metrics_lines(folder)))) > documents.fork_step(
        manifest
    ):
        file = recipe.algorithm.file
        change = (
            f"{file}, or a file that it imports, is not what" if file else "the recipe lacks the file that"
        )
        raise InputError(
            f"The run in {folder} cannot go on: algorithm.file: {change} it was trained with. Undo that, or "
            f"go on under the new one with another run_dir and fork.run={folder} fork.step={step}."
        )


def refuse_misfit(
    recipe: Recipe, parent: Mapping[str, Any], data: Hashes | None = None, total_steps: int | None = None
) -> None:
    """Raise if a fork under this recipe cannot go on from a parent with these settings.

    As in `refuse_changes`, the policy is compared along with the `data`.
    """
    assert recipe.fork
    now, corrected = _settings(recipe, data, None), _corrections(parent, data, None)
    refused = model_identity.policy_changes(parent, now) if data is not None else []
    in_parent = recipe.model_copy(update={"run_dir": recipe.fork.run})
    for key, text in _changes(parent, now).items():
        if key.startswith(SHARED_SETTINGS):
            refused.append(text)
        elif key.startswith("data_hash.") and key not in corrected and parent[key] and now[key]:
            refused += differences.explain(key, parent[key], now[key], in_parent)
    if refused:
        raise InputError(
            f"The fork does not fit its parent {recipe.fork.run}, whose model and rows it must keep:"
            + "".join(f"\n  {text}" for text in dict.fromkeys(refused))
            + "\nUndo that. For other rows, give a new run a checkpoint as model.adapter instead."
        )
    if (total_steps := total_steps or recipe.train.steps) and total_steps < recipe.fork.step:
        key = "train.steps" if recipe.train.steps else "train.epochs"
        raise InputError(
            f"fork.step is {recipe.fork.step}, and {key} gives only {total_steps} steps. "
            "Raise it: a fork's length includes its parent's steps."
        )


def _require_same_origin(recipe: Recipe, origin: Origin | None) -> None:
    """Raise if the recipe's `fork` is not how the run began. The parent may have moved or gone since."""
    fork = recipe.fork
    if origin is None:
        if fork:
            raise InputError(f"The run in {recipe.run_dir} has begun, and is no fork. Set another run_dir.")
    elif fork is None or fork.step != origin.step or not _may_be_parent(fork.run, origin):
        raise InputError(
            f"The run in {recipe.run_dir} is a fork of step {origin.step} of {origin.run}. To resume it, "
            f"give fork.run={origin.run} fork.step={origin.step}. For another run, set another run_dir."
        )


def _may_be_parent(folder: Path, origin: Origin) -> bool:
    other = None if folder == origin.run else documents.read_manifest(folder)
    return other is None or origin.first_start in map(start_digest, other["starts"][:1])


def has_begun(folder: Path) -> bool:
    """Return whether the run has stored anything that depends on its recipe. What it inherits does not."""
    if fork_step := documents.fork_step(documents.read_manifest(folder)):
        steps = [len(documents.metrics_lines(folder)), *layout.logged_steps(folder, "step")]
        return max(steps) > fork_step or any(step >= fork_step for step in layout.logged_steps(folder, "val"))
    stored = (layout.ANY_LOG, f"{layout.CHECKPOINTS}/*", layout.METRICS, layout.VALIDATION)
    return any(any(folder.glob(pattern)) for pattern in stored)


def _changed_content(
    recipe: Recipe, stored: Mapping[str, Any], now: Mapping[str, Any], corrected: Iterable[str]
) -> list[str]:
    """Return a line for each key that has changed the data, a grader or an environment."""
    changed = _changes(stored, now).keys() - {*corrected, *model_identity.moved_judges(recipe, stored, now)}
    known_graders = {value for key, value in stored.items() if key.startswith("grader_hash.")}
    lines = []
    for key, value in now.items():
        kind, _, name = key.partition(".")
        if key in changed and kind in ("data_hash", "grader_hash"):
            lines += differences.explain(key, stored[key], value, recipe)
        elif key in changed and kind == "judge_hash" and f"grader_hash.{name}" not in changed:
            lines.append(f"judge.tasks.{name}: the folder of its judge's model now holds other weights")
        elif kind == "grader_hash" and key not in stored and known_graders and value not in known_graders:
            section = "environments" if name.startswith("environment.") else "judge.tasks"
            lines.append(f"{section}.{name.removeprefix('environment.')}: the run began without it")
    return lines


def _refuse_used_folder(recipe: Recipe) -> None:
    """Raise if a folder without a manifest holds files that a new run would overwrite."""
    folder = recipe.run_dir
    has_logs = layout.logged_steps(folder, "step") or layout.logged_steps(folder, "val")
    if has_logs or any(folder.glob(f"{layout.ANY_CHECKPOINT}/{layout.CHECKPOINT_STATE}")):
        raise InputError(
            f"{folder / layout.MANIFEST} is missing, but the folder holds a run. {documents.RESTORE_ADVICE}"
        )
    weights = (layout.MODEL, layout.PUBLISHED) if recipe.model.tuning == "full" else (layout.ADAPTER,)
    records = (layout.METRICS, layout.VALIDATION, layout.SUMMARY)
    for name in (layout.RECIPE, *weights, layout.CHECKPOINTS, *records):
        if (folder / name).exists():
            raise InputError(
                f"{folder} is not a run's folder (it has no manifest.json), and its {name} would be lost. "
                "Set run_dir."
            )


def data_hashes(train: "Dataset", val: "Dataset | None") -> dict[str, ContentHash | None]:
    """Return the hashes of a run's rows, as the manifest takes them."""
    datasets = {"train": train, "val": val}
    return {
        name: ContentHash(rows.digest, rows.corrections) if rows else None for name, rows in datasets.items()
    }


def grader_hashes(tasks: Iterable[TaskInfo]) -> dict[str, ContentHash]:
    """Return the hashes of a judge's tasks, as the manifest takes them."""
    return {task.name: ContentHash(task.grader_hash, dict(task.corrections)) for task in tasks}


def record_start(recipe: Recipe, data: Hashes, graders: Hashes, *, from_step: int, total_steps: int) -> None:
    """Add this start to the manifest, and write the resolved recipe beside it.

    A run that stays finished keeps the recipe that it was trained with.
    """
    refuse_changes(recipe, data, graders, total_steps)
    manifest = documents.read_manifest(recipe.run_dir) or {
        "format_version": versions.RUN_FOLDER,
        "settings": {},
        "starts": [],
    }
    manifest = remove_stored_secrets(recipe.run_dir, manifest)
    resolved = dump_recipe(recipe)
    settings = _settings(recipe, data, graders) | {"total_steps": total_steps}
    changes = _changes(manifest["settings"], settings)
    corrections = _corrections(manifest["settings"], data, graders)
    has_recipe = (recipe.run_dir / layout.RECIPE).exists()
    is_idle = has_recipe and finished.stays_finished(recipe.run_dir, changes, total_steps)
    if is_idle:
        log.warning("The run has already finished, so nothing is trained. Raise train.steps to go on.")
        changes, corrections, settings = {}, {}, manifest["settings"]
    for key, text in changes.items():
        if key in corrections:
            log.warning("judgeloop has been corrected since the last start (%s). %s", key, corrections[key])
        elif not key.endswith(("url", "_port")) and "_hash." not in key:  # `run` picks new ports every time
            log.warning("Changed since the last start: %s", text)
    if changes.keys() & {"total_steps"} and (
        recipe.train.schedule != "constant" or recipe.train.warmup_share
    ):
        log.warning("The learning rate now follows the schedule of a run of %d steps.", total_steps)
    start = {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "from_step": from_step,
        "recipe_hash": hashlib.sha256(resolved.encode()).hexdigest()[:16],
        "data_hashes": _current(data),
        "grader_hashes": _current(graders),
        "code_hash": _code_hash(),
        "versions": _library_versions(),
        "changes": list(changes.values()),
        "corrections": [f"{key}: {what}" for key, what in corrections.items()],
    }
    manifest |= {"settings": settings, "starts": [*manifest["starts"], start]}
    documents.write_manifest(recipe.run_dir, manifest)
    if not is_idle:
        documents.write_recipe(recipe.run_dir, resolved)


def _settings(recipe: Recipe, data: Hashes | None, graders: Hashes | None) -> dict[str, Any]:
    sections = json.loads(recipe.model_dump_json(include={"model", "rollout", "algorithm", "train"}))
    # One value, so that turning it on or off is a change and not a key that only one side has.
    sections["algorithm"]["overlong_shaping"] = json.dumps(sections["algorithm"]["overlong_shaping"])
    settings = flatten(sections | {"data_hash": _current(data), "grader_hash": _current(graders)})
    policy: dict[str, Any] = model_identity.policy_identity(recipe) if data is not None else {}
    policy |= model_identity.algorithm_identity(recipe.algorithm, with_weights=data is not None)
    return settings | policy | model_identity.judge_identity(recipe, graders or ())


def _current(hashes: Hashes | None) -> dict[str, str | None]:
    return {
        name: hashed.current if isinstance(hashed, ContentHash) else hashed
        for name, hashed in (hashes or {}).items()
    }


def _corrections(stored: Mapping[str, Any], data: Hashes | None, graders: Hashes | None) -> dict[str, str]:
    """Return the stored hashes that differ only because judgeloop was corrected, each with the reason."""
    hashes = flatten({"data_hash": dict(data or {}), "grader_hash": dict(graders or {})})
    return {
        key: hashed.corrections[stored[key]]
        for key, hashed in hashes.items()
        if isinstance(hashed, ContentHash) and stored.get(key) in hashed.corrections
    }


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """Keys that only one side has are no change: a later release may add some."""
    return {
        key: f"{key}: {before[key]} -> {now[key]}" for key in now if before.get(key, now[key]) != now[key]
    }


def _code_hash() -> str:
    """Hash judgeloop's own source, which tells two checkouts of one version apart."""
    digest = hashlib.sha256()
    for package in PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        for source in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def _library_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
