"""math-verify, as a worker process runs it."""

import logging
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from math_verify import parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off

_FINAL_ANSWER = re.compile(r"^[ \t]*(?:####|A:)(.*)\Z", re.MULTILINE)
_MARKED_NUMBER = re.compile(r"^[ \t]*#### *(-?\d(?:[\d,.]*\d)?)[ \t\r]*$", re.MULTILINE)
"""Before the last line, anything but a number after `####` is a Markdown heading."""
_DELIMITED = re.compile(r"(?<!\\)\$.+\$|\\boxed|\\\[|\\\(", re.DOTALL)
_COMMAND = re.compile(r"\\(?:text[a-z]*|math[a-z]+|mbox|operatorname|begin|end) ?\{[^{}]*\}|\\[a-zA-Z]+")
_SCIENTIFIC = re.compile(r"(?<![\w.])(\d*\.?\d+)[eE]([-+]?\d{1,2})(?!\w|\.\d)")
_EULER = re.compile(r"(?<![a-zA-Z\\])e(?![a-zA-Z])")
_PROSE = re.compile(r"\n|(?<![a-zA-Z{])[a-zA-Z]{3,} (?![-+*/=^])")
_WORD = re.compile(r"\n|(?<![^\s*])(?:[a-zA-Z]{3,}|(?i:is|it|so|of|to|be|we))(?![^\s:,.*])")
_DECIMALS = 6


def compare(answer: str, reference: str) -> dict[str, object] | None:
    """None if the reference holds no answer."""
    reference = _spelt_out(_final(reference))
    gold = _read(reference, is_reference=True)
    if not gold:
        return None
    answer = _final(answer)
    given = _read(answer if _EULER.search(reference) else _spelt_out(answer))
    correct = verify(gold, given, float_rounding=_decimals(gold[0]), timeout_seconds=None)
    return {"correct": correct, "answer": str(given[-1])[:200] if given else None}


def _final(text: str) -> str:
    """GSM8K ends with a line such as `#### 18`, and a `$` earlier on would be taken for LaTeX."""
    text = text.rstrip("# \t\r\n")  # a marker with nothing after it says nothing
    if found := _FINAL_ANSWER.search(text):
        return found[1].strip()
    marked = list(_MARKED_NUMBER.finditer(text))
    if marked and not re.search(r"####|\\boxed", text[marked[-1].end() :]):
        return marked[-1][1]
    return text.strip()


def _spelt_out(text: str) -> str:
    """math-verify reads 1e-5 as 1, or as Euler's number less 5. JSON writes small numbers that way."""

    def spell(found: re.Match[str]) -> str:
        exact_as_float = int(found[2]) < 15
        return f"{Decimal(found[0]):f}" if exact_as_float else rf"{found[1]} \times 10^{{{int(found[2])}}}"

    return _SCIENTIFIC.sub(spell, text)


def _read(text: str, *, is_reference: bool = False) -> list[Any]:
    r"""Outside delimiters math-verify sees only plain numbers, so that 2\pi would be 2."""
    if not _DELIMITED.search(text):
        text = text.replace("\\$", "")
        if formula := _bare_formula(text.strip("* ").removesuffix(".").rstrip("*"), is_reference):
            text = f"${formula.replace('$', '')}$"
    return list(parse(text, parsing_timeout=None))


def _bare_formula(text: str, is_reference: bool) -> str | None:
    """All of a text that is one formula, or else the LaTeX among its last words."""
    masked = _COMMAND.sub(lambda found: "\\" * len(found[0]), text)
    if is_reference:
        whole = not _PROSE.search(masked)
    else:  # an answer is more often a number with some words or a unit
        whole = bool(re.search(r"[a-z^]", masked) and not re.search(r"[a-zA-Z]{2}|\n|[^ -~]", masked))
    if whole or re.fullmatch("[a-zA-Z]+", text):
        return text
    edges = [0, *(edge for word in _WORD.finditer(masked) for edge in word.span()), len(text)]
    stretches = [text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)]
    last = next((stretch for stretch in reversed(stretches) if re.search(r"[\d\\]", stretch)), "")
    return last.strip(" :,.*") if _COMMAND.search(last) else None


def _decimals(gold: Any) -> int:
    """Floats are compared after rounding, which must leave a small reference some digits."""
    with suppress(TypeError, ValueError, OverflowError):
        return max(_DECIMALS, 3 - math.floor(math.log10(abs(float(gold)))))
    return _DECIMALS
