"""From overrides with several values to the runs that they stand for."""

import hashlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

from judgeloop_common.errors import InputError
from judgeloop_common.redaction import is_secret_name

MAX_RUNS = 256
_LONGEST_VALUE = 32
_LONGEST_NAME = 200
_NOT_SWEPT = ("run_dir", "mirror", "discovery")


@dataclass(frozen=True)
class Combination:
    """One run of a sweep."""

    name: str
    """Its folder's name, which depends on its own values alone, so that a sweep can be widened."""
    overrides: list[str]


def split_overrides(arguments: Sequence[str]) -> tuple[list[str], list[Combination]]:
    """Return the overrides that all runs share, and the combinations of those that have several values."""
    shared, swept = [], {}
    for argument in arguments:
        key, _, text = argument.partition("=")
        if key in swept:
            raise InputError(f"`{key}` is given twice. List all of its values at once: {key}=a,b,c.")
        if len(values := _split_values(text)) == 1:
            shared.append(argument)
        elif "" in values or len(set(values)) < len(values):
            raise InputError(f"`{key}` has an empty value, or the same one twice.")
        elif key in _NOT_SWEPT or is_secret_name(key.rpartition(".")[2]):
            raise InputError(f"`{key}` cannot be swept. Give it one value, in quotes if that has a comma.")
        else:
            swept[key] = values
    if not swept:
        raise InputError("Give a key several values, such as train.learning_rate=1e-5,3e-5 train.seed=0,1,2.")
    if (count := math.prod(map(len, swept.values()))) > MAX_RUNS:
        raise InputError(f"That is {count:,} runs, and a sweep may have {MAX_RUNS}.")
    grid = [dict(zip(swept, values, strict=True)) for values in product(*swept.values())]
    return shared, [Combination(_name(each), [f"{key}={each[key]}" for key in each]) for each in grid]


def _split_values(text: str) -> list[str]:
    """Split at the commas that are outside brackets, braces and quoted values."""
    values, start, depth = [], 0, 0
    quoted = r"""(?<![^\s,:\[{])(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")"""
    for token in re.finditer(rf"{quoted}|[\[\]{{}},]", text):
        depth += (token[0] in ("[", "{")) - (token[0] in ("]", "}"))
        if token[0] == "," and not depth:
            values.append(text[start : token.start()].strip())
            start = token.end()
    return [*values, text[start:].strip()]


def _name(values: dict[str, str]) -> str:
    """Name a folder such as learning_rate-1e-5_seed-0. A hash stands for what a name cannot hold."""
    last_words = [key.rpartition(".")[2] for key in values]
    parts = []
    for key, word in sorted(zip(values, last_words, strict=True)):
        label = word if last_words.count(word) == 1 else key
        parts.append(f"{_plain(label, _LONGEST_NAME)}-{_plain(values[key], _LONGEST_VALUE)}")
    return _plain("_".join(parts), _LONGEST_NAME)


def _plain(text: str, longest: int) -> str:
    plain = re.sub(r"[^A-Za-z0-9_.-]+", "-", text)[-longest:]
    return plain if plain == text else f"{plain.strip('-.')}-{hashlib.sha256(text.encode()).hexdigest()[:6]}"
