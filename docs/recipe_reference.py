"""Prints recipe-reference.md from the recipe's schema. `make docs` runs it."""

import json
import typing
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from judgeloop_common.recipe import JudgeRecipe

INTRODUCTION = """# Recipe reference

Every key of a recipe, generated from the schema by `make docs`. [Recipes](recipes.md) explains `extends`,
overrides and paths. `run` needs `model` and `data`; `serve judge` needs neither."""


def parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from parts(argument)


def sections_in(field: FieldInfo) -> list[type[BaseModel]]:
    return [
        part for part in parts(field.annotation) if isinstance(part, type) and issubclass(part, BaseModel)
    ]


def choices(field: FieldInfo) -> list[str]:
    literals = [part for part in parts(field.annotation) if typing.get_origin(part) is typing.Literal]
    return [value for literal in literals for value in typing.get_args(literal)]


def title(section: type[BaseModel], path: str) -> str:
    for tag in ("grader", "kind"):
        if tag in section.model_fields:
            return f"`{path}` with `{tag}: {choices(section.model_fields[tag])[0]}`"
    return f"`{path}`" if path else "Top level"


def row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else ""
    if not (field.is_required() or field.default is None or isinstance(field.default, BaseModel)):
        default = f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"
    meaning = " ".join((field.description or "").split())
    if len(options := choices(field)) > 1:
        meaning += f" One of: {', '.join(f'`{option}`' for option in options)}."
    return f"| `{name}` | {default} | {meaning.replace('|', '&#124;')} |"


def tables(section: type[BaseModel], path: str, shown: set[Any]) -> Iterator[str]:
    section.model_rebuild()
    rows = [row(name, field) for name, field in section.model_fields.items()]
    yield "\n".join(
        [f"## {title(section, path)}\n", "| Key | Default | Meaning |", "| --- | --- | --- |", *rows]
    )
    for name, field in section.model_fields.items():
        named = any(typing.get_origin(part) is dict for part in parts(field.annotation))
        fresh = [inner for inner in dict.fromkeys(sections_in(field)) if inner not in shown]
        shown.update(fresh)  # or one could appear below its sibling, as a grader below `weighted`
        for inner in fresh:
            yield from tables(inner, f"{path}.{name}{'.NAME' if named else ''}".lstrip("."), shown)


if __name__ == "__main__":
    print(INTRODUCTION, *tables(JudgeRecipe, "", set()), sep="\n\n")
