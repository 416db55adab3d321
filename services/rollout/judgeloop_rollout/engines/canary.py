"""An adapter with the same tensors as another but large random weights, written without torch."""

import json
import random
import shutil
import struct
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.peft_files import CONFIG_FILE, WEIGHTS_FILE

PROMPTS = [list(range(start, start + 8)) for start in (10, 50, 90, 130)]

_LEAST_EFFECT = 1e-3
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_NOISE_VALUES = 65_521  # a prime, so that no two rows of a matrix are the same
_ENCODINGS = {
    "F32": lambda value: struct.pack("<f", value),
    "F16": lambda value: struct.pack("<e", value),
    "BF16": lambda value: struct.pack("<f", value)[2:],
}


def layout(folder: Path) -> str:
    """The names, shapes and formats of the adapter's tensors."""
    return str(sorted((name, entry["shape"], entry["dtype"]) for name, entry in _header(folder)[1].items()))


def write_loud_copy(folder: Path, copy: Path) -> None:
    head, entries = _header(folder)
    stream = random.Random(0)
    values = [stream.choice((-0.05, 0.05)) for _ in range(_NOISE_VALUES)]
    noise = {dtype: b"".join(map(encode, values)) for dtype, encode in _ENCODINGS.items()}
    copy.mkdir(exist_ok=True)  # an engine that died may have left it
    shutil.copyfile(folder / CONFIG_FILE, copy / CONFIG_FILE)
    with (copy / WEIGHTS_FILE).open("wb") as file:
        file.write(head)
        for entry in entries.values():
            (start, end), block = entry["data_offsets"], noise[entry["dtype"]]
            file.seek(len(head) + start)
            file.write((block * ((end - start) // len(block) + 1))[: end - start])


def had_effect(plain: list[float], adapted: list[float], plain_again: list[float]) -> bool:
    """In 16 bits logprobs move with the batch, so the effect must stand out from a repeat's difference."""
    effect, noise = (
        max(abs(a - b) for a, b in zip(plain, other, strict=True)) for other in (adapted, plain_again)
    )
    return effect > max(_LEAST_EFFECT, 3 * noise)


def _header(folder: Path) -> tuple[bytes, dict[str, Any]]:
    """A safetensors file begins with the length of a JSON object that places each tensor."""
    path = folder / WEIGHTS_FILE
    try:
        with path.open("rb") as file:
            head = file.read(8)
            head += file.read(min(int.from_bytes(head, "little"), _MAX_HEADER_BYTES))
        entries = {name: entry for name, entry in json.loads(head[8:]).items() if name != "__metadata__"}
        data_bytes = path.stat().st_size - len(head)
        places = [(entry["dtype"], *entry["data_offsets"], entry["shape"]) for entry in entries.values()]
        if places and all(
            dtype in _ENCODINGS and 0 <= start <= end <= data_bytes for dtype, start, end, _ in places
        ):
            return head, entries
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise InputError("The adapter is not a safetensors file of 16- or 32-bit floats.")
