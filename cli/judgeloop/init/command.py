"""`judgeloop init`."""

import os
import shlex
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from judgeloop.arguments import refuse_url
from judgeloop_common.errors import InputError, cause_of
from judgeloop_common.files import files_at

TEMPLATES = Path(__file__).with_name("templates")

_NOT_A_MODULE = ".template"
"""A template's Python file has this further suffix, so that it is not taken for a module of ours."""
_MOVED = {"../../data/": "data/", "recipes/abforge/": "", "recipes/": ""}
"""The paths in a recipe from recipes/, as they are in a folder of its own."""


class Template(StrEnum):
    RUBRIC = "rubric"
    MATH = "math"
    AGENT = "agent"
    SFT = "sft"
    ABFORGE = "abforge"


def init(
    template: Annotated[
        Template, typer.Argument(case_sensitive=False, help="What to start from.")
    ] = Template.RUBRIC,
    folder: Annotated[
        Path | None, typer.Argument(help="By default one with the template's name.", callback=refuse_url)
    ] = None,
) -> None:
    """Write a recipe, sample rows and a short README that run as they are."""
    source, folder = TEMPLATES / template, folder or Path(template)
    names = {file: str(file.relative_to(source)).removesuffix(_NOT_A_MODULE) for file in files_at(source)}
    files = {folder / name: _text(file) for file, name in names.items()}
    if taken := [path for path in files if os.path.lexists(path)]:
        raise InputError(f"{taken[0]} exists already, so nothing was written. Name another folder.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {cause_of(error)}.") from None
    print(f"Wrote {folder}: {', '.join(str(path.relative_to(folder)) for path in files)}\n")
    first_commands = files[folder / "README.md"].split("```")[1].splitlines()[1:]
    change = [] if folder == Path() else [f"cd {shlex.quote(str(folder))}"]
    print("Its README.md begins with:", *change, *first_commands, sep="\n  ")


def _text(file: Path) -> str:
    text = file.read_text(encoding="utf-8")
    for old, new in _MOVED.items() if file.suffix == ".yaml" else ():
        text = text.replace(old, new)
    return text


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Train")(init)
