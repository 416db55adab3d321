"""The header of a safetensors file, read without torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit


class Header(NamedTuple):
    raw: bytes
    tensors: dict[str, Any]
    """Each one's dtype, shape and data_offsets, by name."""


def read_header(path: Path) -> Header | None:
    """None unless the file holds tensors, and all that its header promises.

    It begins with the length of a JSON object that places each tensor.
    """
    with path.open("rb") as file:
        raw = file.read(8)
        raw += file.read(min(int.from_bytes(raw, "little"), _MAX_HEADER_BYTES))
    data_bytes = path.stat().st_size - len(raw)
    try:
        tensors = {name: entry for name, entry in json.loads(raw[8:]).items() if name != "__metadata__"}
        places = [(entry["dtype"], entry["shape"], *entry["data_offsets"]) for entry in tensors.values()]
        if places and all(
            isinstance(dtype, str) and 0 <= start <= end <= data_bytes for dtype, _, start, end in places
        ):
            return Header(raw, tensors)
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    return None
