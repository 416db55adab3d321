"""From a YAML file and key=value overrides to a validated recipe, and back."""

import json
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import yaml
from pydantic import BaseModel, ValidationError

from judgeloop_common.errors import InputError
from judgeloop_common.files import read_text
from judgeloop_common.recipe.base import LocatedText
from judgeloop_common.recipe.schema import JudgeRecipe

RecipeT = TypeVar("RecipeT", bound=JudgeRecipe)


def load_recipe(schema: type[RecipeT], path: Path | None, overrides: Sequence[str] = ()) -> RecipeT:
    """Validate the file at `path`, the recipes that it extends and the overrides, as `schema`."""
    data: dict[str, Any] = {}
    if path is not None:
        data = {"run_dir": default_run_dir(path)} | _read(path.resolve(), ())
    for override in overrides:
        data = _merge(data, _parse_override(override))
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        problems = dict.fromkeys(_describe(problem, data) for problem in error.errors())
        raise InputError(f"{path or 'The recipe'}: " + "\n  ".join(problems)) from None


def default_run_dir(recipe_path: Path) -> Path:
    return (recipe_path.resolve().parent / "runs" / recipe_path.stem).resolve()


def dump_recipe(recipe: BaseModel) -> str:
    """YAML with every default filled in and every path absolute, which loads as the same recipe."""
    return yaml.safe_dump(json.loads(recipe.model_dump_json()), sort_keys=False, allow_unicode=True)


def _read(path: Path, extended_by: tuple[Path, ...]) -> dict[str, Any]:
    if path in extended_by:
        raise InputError(f"{path} extends itself, through {extended_by[-1]}.")
    data = _parse_yaml(read_text(path, "recipe"), str(path), path.parent)
    if not isinstance(data, dict):
        raise InputError(f"{path} must be a YAML mapping, with keys such as `model` and `judge`.")
    parent = data.pop("extends", None)
    if parent is None:
        return data
    if not isinstance(parent, str):
        raise InputError(f"{path}: `extends` must be the path of one recipe.")
    inherited = _read((path.parent / parent).resolve(), (*extended_by, path))
    for key in ("run_dir", "mirror"):  # two runs cannot share either
        inherited.pop(key, None)
    return _merge(inherited, data)


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not key or not equals:
        raise InputError(f"`{override}` is not an override. Write key=value, such as train.steps=10.")
    value = _parse_yaml(text, f"The override `{override}`", Path.cwd())
    *sections, last = key.split(".")
    nested = {last: value}
    for section in reversed(sections):
        nested = {section: nested}
    return nested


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
        both_mappings = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value, (*path, key)) if both_mappings else value
    return merged


def _parse_yaml(text: str, origin: str, folder: Path) -> Any:
    class Loader(yaml.SafeLoader):
        def construct_located(self, node: yaml.ScalarNode) -> LocatedText:
            located = LocatedText(self.construct_scalar(node))
            located.folder = folder
            return located

        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
            seen = set()
            for key, _ in node.value:
                if isinstance(key, yaml.ScalarNode):
                    if key.value in seen:
                        line = key.start_mark.line + 1
                        raise InputError(f"{origin}, line {line}: `{key.value}` is given twice.")
                    seen.add(key.value)
            return super().construct_mapping(node, deep)

    Loader.add_constructor("tag:yaml.org,2002:str", Loader.construct_located)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line}: this is not valid YAML ({error.problem}).") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{origin}: this is not valid YAML ({error}).") from None


def _describe(problem: Any, data: Any) -> str:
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
        message += f", not {problem['input']!r}."
    return f"{'.'.join(keys)}: {message}" if keys else message
