"""The demo's rule that a reply must name the customer's problem."""

import re
from typing import Any


def score(response: str, extra: dict[str, Any]) -> float:
    """Return the share of the complaint's longer words that the reply leaves out."""
    wanted, said = (set(re.findall(r"[a-z]{4,}", text.lower())) for text in (extra["complaint"], response))
    return len(wanted - said) / len(wanted)
