"""Says which of a recipe's keys is behind a hash that has changed, by comparing it with the run's own."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import OpenAIBackend
from judgeloop_common.recipe.tasks import PythonTask, TaskConfig, leaves
from judgeloop_common.recipe.tool_servers import McpConfig
from judgeloop_common.user_code.imports import follow_imports
from judgeloop_store.dotted_keys import value_at
from judgeloop_store.run import documents

_NOT_HASHED = {
    *("path", "file", "workers", "max_concurrency", "max_retries", "max_output_tokens", "timeout_seconds"),
    *("url", "replicas", "api", "api_key_env", "auth", "entra_scope", "cache_breakpoint", "prices"),
    *("api_key_header", "service_tier"),
    *("requests_per_minute", "tokens_per_minute", "vllm", "device", "batch_tokens"),
    *("max_parallel", "max_seconds", "token_env", "servers"),
}
"""These keys say where something is and how fast it goes. A change in them explains no hash."""
_NAMED_BY_THE_USER = ("extra_body", "options", "reset", "chat_template_args", "fields", "parts")
_MAY_HOLD_SECRETS = {"extra_body", "options", "reset"}
_SHOWN_CHARACTERS = 60


def explain(hash_key: str, before: Any, now: Any, recipe: Recipe) -> list[str]:
    """Return a line for each key that is behind the change of this hash in the manifest's settings."""
    kind, _, name = hash_key.partition(".")
    if kind == "data_hash":
        other_split = "data.val" if name == "train" else "data.train"
        keys = changed_keys(recipe, ("data",), ("model", "tokenizer"), ("model", "chat_template"))
        lines = [text for key, text in keys.items() if not key.startswith(other_split)]
        paths = ", ".join(source.path for source in getattr(recipe.data, name) or ())
        edited = f"data.{name}: the rows of {paths} have changed, or the tokenizer or its chat template has"
        return [f"{line} ({hash_key} in the manifest)" for line in lines or [edited]]
    if name.startswith("environment."):
        name = name.removeprefix("environment.")
        lines = list(changed_keys(recipe, ("environments", name)).values())
        file = getattr(recipe.environments.get(name), "file", None)
        edited_files = [f"environments.{name}.file: {_edited(file)}"] if file else []
        config = recipe.environments.get(name)
        if isinstance(config, McpConfig) and (scripts := config.local_scripts()):
            names = ", ".join(script.name for script in scripts)
            edited_files = [f"environments.{name}: a script of its servers was edited ({names})"]
        return lines or edited_files or [f"environments.{name} has changed"]
    if lines := list(changed_grader_keys(recipe, name).values()):
        return lines
    graders = [grader for grader, _ in leaves(task)] if (task := recipe.judge.tasks.get(name)) else []
    causes = [_edited(grader.file) for grader in graders if isinstance(grader, PythonTask)]
    if task and _loads_a_model(task, recipe):
        causes.append("the folder of its judge's model now holds other weights or another tokenizer")
    if any(grader.asks_model for grader in graders):
        causes.append("an environment variable names another judge model, or judge.url another judge")
    served = f"the judge serves it with another grader ({hash_key}: {before} -> {now})"
    return [f"judge.tasks.{name}: {', or '.join(causes) or served}"]


def _loads_a_model(task: TaskConfig, recipe: Recipe) -> bool:
    asked = [backend for grader, backend in leaves(task, recipe.judge.backend) if grader.asks_model]
    return not all(isinstance(backend, OpenAIBackend) for backend in asked)


def changed_grader_keys(recipe: Recipe, task: str) -> dict[str, str]:
    """Return `changed_keys` for a task, and for the judge's settings that its graders inherit."""
    config = recipe.judge.tasks.get(task)
    asks_model = config is None or any(grader.asks_model for grader, _ in leaves(config))
    inherited = [("judge", "backend"), ("judge", "show_images")] if asks_model else []
    return changed_keys(recipe, ("judge", "tasks", task), *inherited)


def changed_keys(recipe: Recipe, *sections: tuple[str, ...]) -> dict[str, str]:
    """Return the keys of these sections that differ from the run's recipe, each with a line on how."""
    changes: dict[str, str] = {}
    with suppress(InputError):
        if not (stored := documents.read_recipe(recipe.run_dir)):
            return {}
        current = json.loads(recipe.model_dump_json())
        for keys in sections:
            changes.update(_compare(keys, value_at(stored, keys), value_at(current, keys)))
    return changes


def _compare(keys: tuple[str, ...], before: Any, now: Any) -> Iterator[tuple[str, str]]:
    key = ".".join(keys)
    if before == now:
        return
    if isinstance(before, dict) and isinstance(now, dict):
        if keys[-1] in _NAMED_BY_THE_USER:
            names = before.keys() | now.keys()
        else:  # a later release may have added some
            names = (before.keys() & now.keys()) - _NOT_HASHED
        for name in sorted(names):
            yield from _compare((*keys, name), before.get(name), now.get(name))
    elif isinstance(before, list) and isinstance(now, list) and len(before) == len(now):
        for number, pair in enumerate(zip(before, now, strict=True)):
            yield from _compare((*keys, str(number)) if len(now) > 1 else keys, *pair)
    elif _MAY_HOLD_SECRETS & set(keys) or isinstance(before, dict) or isinstance(now, dict):
        yield key, f"{key} has changed"
    else:
        yield key, f"{key}: {_shown(before)} -> {_shown(now)}"


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."


def _edited(file: Path) -> str:
    imported: list[str] = []
    with suppress(InputError):
        imported = sorted(each.name for each in follow_imports(file).files - {file} if each.suffix == ".py")
    also = f" or a file that it imports ({', '.join(imported)})" if imported else ""
    return f"{file}{also} was edited"
