"""math-verify, as a worker process runs it."""

import logging
import re

from math_verify import parse, verify

logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its own timeouts are off

_FINAL_ANSWER = re.compile(r"^[ \t]*(?:####|A:)(.*)\Z", re.MULTILINE)


def compare(answer: str, reference: str) -> dict[str, object] | None:
    """None if the reference holds no answer."""
    reference = _final(reference)
    bare = not re.search(r"\$.+\$|\\boxed|\\\[|\\\(|\n|(?<![\\a-zA-Z{])[a-zA-Z]{3,} ", reference)
    gold = _parse(f"${reference.replace('$', '')}$" if bare else reference)
    if not gold:
        return None
    given = _parse(_final(answer))
    correct = verify(gold, given, timeout_seconds=None)
    return {"correct": correct, "answer": str(given[-1])[:200] if given else None}


def _final(text: str) -> str:
    """GSM8K ends with a line such as `#### 18`, and a `$` earlier on would be taken for LaTeX."""
    found = _FINAL_ANSWER.search(text.rstrip())
    return (found[1] if found else text).strip()


def _parse(text: str) -> list[object]:
    return list(parse(text, parsing_timeout=None))
