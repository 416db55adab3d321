"""A recipe's Python graders and environments, and what they import. The files are read, never run."""

import ast
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.recipe import JudgeRecipe
from judgeloop_common.recipe.tasks import PythonTask, leaves


@dataclass
class UserCode:
    files: set[Path] = field(default_factory=set)
    """Those that the recipe names, the modules and packages beside them that they import, and `include`."""
    libraries: dict[str, Path] = field(default_factory=dict)
    """Each other module that they import and Python lacks, with a file that imports it."""


def find_user_code(recipe: JudgeRecipe) -> UserCode:
    found = UserCode()
    for task in recipe.judge.tasks.values():
        for grader, _ in leaves(task):
            if isinstance(grader, PythonTask):
                _follow(grader.file, found)
    for environment in recipe.environments.values():
        if file := getattr(environment, "file", None):
            _follow(file, found)
    for path in recipe.include:
        found.files.update(files_at(path))
    return found


def files_at(path: Path) -> list[Path]:
    """A file, or a folder's files. Hidden ones and env files stay behind, since they may hold keys."""
    if path.is_file():
        return [path]
    if not path.is_dir():
        raise InputError(f"The recipe names {path}, which does not exist.")
    files = []
    for parent, folders, names in os.walk(path, followlinks=True):
        folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
        files += [Path(parent, name) for name in names if name[0] != "." and not name.endswith(".env")]
    return sorted(file for file in files if file.is_file())


def _follow(entry: Path, found: UserCode) -> None:
    waiting, seen = files_at(entry), set()
    while waiting:
        if (file := waiting.pop()) in seen:
            continue
        seen.add(file)
        for name in _imports(file) - sys.stdlib_module_names if file.suffix == ".py" else ():
            module, package = entry.parent / f"{name}.py", entry.parent / name
            if module.is_file():
                waiting.append(module)
            elif any(package.rglob("*.py")):
                waiting += files_at(package)
            else:
                found.libraries.setdefault(name, file)
    found.files |= seen


def _imports(file: Path) -> set[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # `check` reports that, if the file is one that runs
        return set()
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.add(node.module)
    return {name.partition(".")[0] for name in names}
