"""Loads a YAML file and key=value overrides as a validated recipe, and writes a recipe back as YAML."""

import json
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.files import read_text
from judgeloop_common.recipe.algorithm import under_preset
from judgeloop_common.recipe.base import to_path
from judgeloop_common.recipe.schema import JudgeRecipe, Recipe, RolloutRecipe
from judgeloop_common.recipe.secrets import with_values
from judgeloop_common.recipe.syntax import parse_file, parse_value, to_yaml
from judgeloop_common.redaction import MASK, is_secret_name, known_secrets

RecipeT = TypeVar("RecipeT", bound=JudgeRecipe)

OWN_SERVICES_VARIABLE = "_JUDGELOOP_OWN_SERVICES"
"""How `run` tells the trainer which services it started. Their addresses end with it, so no dump has them."""

_RESOLVED = "# Every default is filled in. Those of `algorithm` come from the preset "
"""A resolved recipe's first line, which tells the preset's keys from the user's once `preset` is edited."""


def load_recipe(
    schema: type[RecipeT], path: Path | None, overrides: Sequence[str | dict[str, Any]] = ()
) -> RecipeT:
    """Validate the file at `path`, the recipes that it extends and the overrides, as `schema`.

    An override is key=value, or a mapping of sections that JSON can hold.
    """
    data: dict[str, Any] = {}
    if path is not None:
        data = {"run_dir": default_run_dir(path)} | _read(path.resolve(), ())
    data = _apply(data, list(map(_parse_override, overrides)))
    data = with_values(data, partial(_is_needed, schema, data))
    try:
        recipe = schema.model_validate(data)
    except ValidationError as error:
        problems = dict.fromkeys(_describe(problem, data) for problem in error.errors())
        raise InputError(f"{path or 'The recipe'}: " + "\n  ".join(problems)) from None
    _refuse_urls_as_paths(recipe.model_dump(), f"{path or 'The recipe'}: ")
    return recipe


def url_scheme(path: Path) -> str | None:
    """Return the scheme, such as `s3:`, if the path was typed as a URL."""
    return next((part for part in path.parts if re.fullmatch(r"[A-Za-z][\w+.-]+(::\w+)*:", part)), None)


def default_run_dir(recipe_path: Path) -> Path:
    """Return runs/NAME beside the recipe NAME.yaml."""
    return (recipe_path.resolve().parent / "runs" / recipe_path.stem).resolve()


def dump_recipe(recipe: JudgeRecipe) -> str:
    """Return the resolved recipe: YAML with every default and absolute paths, which loads as the same recipe.

    It has variables in place of secrets. This process has them set, and so have those that it starts.
    """
    settings = json.loads(recipe.model_dump_json())
    for service in os.environ.get(OWN_SERVICES_VARIABLE, "").split():
        settings[service]["url"] = None
    return f"{_RESOLVED}{recipe.algorithm.preset}.\n{to_yaml(settings)}"


def _is_needed(schema: type[JudgeRecipe], data: dict[str, Any], keys: tuple[str, ...]) -> bool:
    """Return whether the reader of a recipe uses this setting.

    Services on other machines have their own secrets.
    """
    if not issubclass(schema, Recipe):
        return keys[0] == ("rollout" if issubclass(schema, RolloutRecipe) else "judge")
    if keys[:2] in (("judge", "backend"), ("judge", "tasks"), ("rollout", "vllm")):
        section = data.get(keys[0])
        return not (data.get("discovery") or (isinstance(section, dict) and section.get("url")))
    return True


def _refuse_urls_as_paths(value: Any, place: str) -> None:
    """s3://bucket/run would be made as a local folder `s3:`. One that is really there is taken as it is."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_urls_as_paths(item, f"{place}{key}.")
    scheme = url_scheme(value) if isinstance(value, Path) else None
    if scheme and not Path(*value.parts[: value.parts.index(scheme) + 1]).exists():
        raise InputError(
            f"{place.removesuffix('.')} takes a path on this machine, not a {scheme}// URL. "
            "Only `mirror`, which keeps a copy of a run in a store, and the rows of `data` take one."
        )


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    """Read a recipe file, merged over the recipes that it extends."""
    if path in extended_by:
        raise InputError(f"{path} extends itself, through {extended_by[-1]}.")
    text = read_text(path, "recipe")
    data = parse_file(text, path)
    if not isinstance(data, dict):
        raise InputError(f"{path} must be a YAML mapping, with keys such as `model` and `judge`.")
    if (resolved := re.match(rf"{re.escape(_RESOLVED)}(\w+)", text)) and (preset := _preset(data)):
        data["algorithm"] = under_preset(data["algorithm"] | {"preset": resolved[1]}, preset)
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` must be the path of one recipe.")
    try:
        parent_path = to_path(parent)
    except ValueError as error:
        raise InputError(f"{path}: extends: {error}") from None
    inherited = _read(parent_path, (*extended_by, path))
    for key in ("run_dir", "mirror", "fork"):  # these say which run it is, and not how it trains
        inherited.pop(key, None)
    return _apply(inherited, [data])


def _parse_override(override: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(override, dict):
        return dict(parse_value(to_yaml(override), "The settings"))
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise InputError(f"`{override}` is not an override. Write key=value, such as train.steps=10.")
    value = parse_value(text, f"The override of `{key}`")
    *sections, last = key.split(".")
    nested = {last: value}
    for section in reversed(sections):
        nested = {section: nested}
    return nested


def _preset(data: dict[str, Any]) -> str | None:
    section = data.get("algorithm")
    preset = section.get("preset") if isinstance(section, dict) else None
    return preset if isinstance(preset, str) else None


def _apply(base: dict[str, Any], layers: list[dict[str, Any]]) -> dict[str, Any]:
    """Merge the layers over `base`, in order.

    A preset among the layers replaces that of `base`, but no key of another layer, whatever the order.
    """
    presets = list(filter(None, map(_preset, layers)))
    if presets and isinstance(base.get("algorithm"), dict):
        base = base | {"algorithm": under_preset(base["algorithm"], presets[-1])}
    for layer in layers:
        base = _merge(base, layer)
    return base


def _is_resolved_source(value: Any) -> bool:
    """A resolved recipe holds a lone source of rows in a list, with every key."""
    match value:
        case [{"path": _, "task": _, "weight": _, "limit": _, "fields": _}]:
            return True
    return False


def _merge(base: dict[str, Any], changes: dict[str, Any], path: tuple[str, ...] = ()) -> dict[str, Any]:
    """Mappings merge key by key. A backend, grader or environment of another kind shares no keys."""
    match path:
        case ("judge", *_, "tasks" | "parts", _):
            tag, before = "grader", base.get("grader")
        case ("judge", *_, "backend"):
            tag, before = "kind", base.get("kind", "openai")
        case ("environments", _):
            tag, before = "kind", base.get("kind")
        case _:
            tag, before = "", None
    if before and changes.get(tag, before) != before:
        return changes
    merged = dict(base)
    for key, value in changes.items():
        earlier = base[key][0] if _is_resolved_source(base.get(key)) else base.get(key)
        if isinstance(value, dict) and isinstance(earlier, dict):
            merged[key] = _merge(earlier, value, (*path, key))
        else:
            merged[key] = value
    return merged


def _describe(problem: Any, data: Any) -> str:
    """Turn one of pydantic's errors into a sentence that names the recipe's key, and shows no secret."""
    # pydantic's location also names the member of a union, which is no key of the user's.
    keys = []
    for part in problem["loc"]:
        if (isinstance(data, dict) and part in data) or (isinstance(data, list) and isinstance(part, int)):
            keys.append(str(part))
            data = data[part]
    if problem["type"] == "missing":
        return f"`{'.'.join([*keys, problem['loc'][-1]])}` is required."
    if problem["type"].startswith("union_tag_"):
        context = problem["ctx"]
        key = ".".join([*keys, context["discriminator"].strip("'")])
        if "tag" not in context:
            return f"`{key}` is required."
        return f"`{key}` must be one of {context['expected_tags']}, not {context['tag']!r}."
    message: str = problem["msg"].removeprefix("Value error, ")
    if problem["type"] != "value_error" and not isinstance(problem["input"], dict | list):
        is_secret = str(problem["input"]) in known_secrets or any(map(is_secret_name, keys[-1:]))
        message += f", not {MASK if is_secret else repr(problem['input'])}."
    return f"{'.'.join(keys)}: {message}" if keys else message
