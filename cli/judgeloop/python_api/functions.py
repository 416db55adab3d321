"""Reward functions that a program holds, as a file that a `python` grader's workers can load."""

import functools
import hashlib
import io
import pickle
import pickletools
import sys
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.redaction import evident_secrets
from judgeloop_common.user_code.imports import code_hash
from judgeloop_common.user_code.rewards import RewardSignature

LIST_NAME = "rewards"
_CACHED_FUNCTION = type(functools.cache(len))

_LOADER = '''\
"""Loads the reward functions that judgeloop.train was given. Their digest is {digest}."""

import pathlib
import pickle
import sys

with pathlib.Path(__file__).with_suffix(".pickle").open("rb") as file:
    sys.path += [folder for folder in pickle.load(file) if folder not in sys.path]
    {name} = pickle.load(file)
'''


def write_functions(functions: Sequence[Callable[..., Any]], folder: Path) -> tuple[Path, Path]:
    """Write a Python file that has the functions as a list, and the pickle that it reads them from.

    The Python file is what the grader's hash covers. It changes only if the functions do.
    """
    if not functions:
        raise InputError("`reward` is an empty list.")
    for function in functions:
        if not callable(function) or hasattr(function, "state_dict"):
            raise InputError(
                f"`reward` holds a {type(function).__name__}, not a function. "
                'A reward model is given as reward={"grader": "reward_model", "model": ...}.'
            )
        signature = RewardSignature.of(function)
        signature.require_callable()
        try:
            copied = _pickled(function)
        except Exception as error:  # pickling runs the code of whatever the function refers to
            raise InputError(
                f"`{signature.name}` cannot be sent to the judge's processes: {summarize(error)}. "
                "If it uses a client, a lock or an open file, make that inside the function."
            ) from None
        texts = (value for _, value, _ in pickletools.genops(copied) if isinstance(value, str))
        if any(any(evident_secrets(text)) for text in texts):
            raise InputError(
                f"`{signature.name}` refers to what looks like a key, which would be saved in the run's "
                "inputs/ and mirrored. Read it from os.environ inside the function."
            )
    described = io.BytesIO()
    _Describer(described).dump(list(functions))
    digest = hashlib.sha256(described.getvalue()).hexdigest()[:12]
    code, pickled = folder / f"reward-{digest}.py", folder / f"reward-{digest}.pickle"
    code.write_text(_LOADER.format(digest=digest, name=LIST_NAME), encoding="utf-8")
    import_path = [str(Path(entry).absolute()) for entry in sys.path]
    pickled.write_bytes(pickle.dumps(import_path) + _pickled(list(functions)))
    return code, pickled


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies a notebook's cached helpers too, which cloudpickle would only name."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _CACHED_FUNCTION) and value.__module__ == "__main__":
            return functools.cache, (value.__wrapped__,)
        return super().reducer_override(value)


def _pickled(value: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Describer(_Pickler):
    """Writes what functions do and use, in bytes that are the same in a new interpreter.

    A real pickle is not: it has a notebook cell's temporary name, line numbers, sets in the order of their
    hashes, and a random id for each class. It also only names what is imported from the user's own files.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._classes: set[type] = set()

    def persistent_id(self, value: Any) -> Any:
        """Return what stands for the value, or None if it stands for itself."""
        if type(value) is str:
            return value.encode(errors="backslashreplace")  # whether two equal texts are one is chance
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, type) and (value.__module__ == "__main__" or "<locals>" in value.__qualname__):
            if value in self._classes:
                return [value.__qualname__]
            self._classes.add(value)
            return [value.__qualname__, value.__bases__, _own_members(value)]
        if isinstance(value, FunctionType | type | ModuleType) and (file := _users_file(value)):
            return [getattr(value, "__qualname__", value.__name__), code_hash(file, "reward's file")]
        return None


def _own_members(kind: type) -> list[tuple[str, Any]]:
    """List a class's methods and constants, without what Python and libraries have added to it."""
    members = vars(kind).items()
    return [
        (name, each) for name, each in members if not name.startswith(("__", "_abc_")) or _is_written(each)
    ]


def _is_written(member: Any) -> bool:
    return isinstance(member, FunctionType) and not member.__code__.co_filename.startswith("<string")


def _users_file(value: FunctionType | type | ModuleType) -> Path | None:
    """Return the file that the value is imported from, unless it belongs to Python or a library."""
    if isinstance(value, ModuleType):
        module: ModuleType | None = value
    else:
        module = sys.modules.get(value.__module__)
        if getattr(module, value.__qualname__, None) is not value:
            return None  # it is pickled whole, with what it has captured
    name = getattr(module, "__file__", None) or ""
    if module is sys.modules.get("__main__") or not name.endswith(".py"):
        return None
    file = Path(name)
    is_installed = {"site-packages", "dist-packages"} & set(file.parts)
    return None if is_installed or file.is_relative_to(sysconfig.get_path("stdlib")) else file
