"""A canary is an adapter with the same tensors as a real one, but large random weights.

vLLM silently ignores an adapter whose layer names it does not know. A real adapter that is still near zero
cannot show this, but its canary must change the output. There is one canary for each kind of block, such as
attention, since vLLM may know the names of only some. Canaries are written without torch.
"""

import random
import re
import shutil
import struct
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.model.peft_files import CONFIG_FILE, WEIGHTS_FILE
from judgeloop_rollout.tensor_files import Header, read_header

PROMPTS = [list(range(start, start + 8)) for start in (10, 50, 90, 130)]

_LEAST_EFFECT = 1e-3
_NOISE_VALUES = 65_521  # a prime, so that no two rows of a matrix are the same
_BLOCK = re.compile(r"\.\d+\.(\w+(?:\.experts)?)\.")
_ENCODINGS = {
    "F32": lambda value: struct.pack("<f", value),
    "F16": lambda value: struct.pack("<e", value),
    "BF16": lambda value: struct.pack("<f", value)[2:],
}


def layout(folder: Path) -> str:
    """Return the names, shapes and dtypes of the adapter's tensors. One canary answers for each layout."""
    tensors = _header(folder).tensors
    return str(sorted((name, entry["shape"], entry["dtype"]) for name, entry in tensors.items()))


def blocks(folder: Path) -> list[str]:
    """List the kinds of block that the adapter changes, such as self_attn, mlp and mlp.experts.

    Those of other encoders are left out, since they play no part in a text's logprobs. If no block
    has a name, the one entry is empty, and stands for the whole adapter.
    """
    names = [name for name in _header(folder).tensors if not re.search("visual|vision|audio", name)]
    return sorted(set(filter(None, map(_block, names)))) or [""]


def write_canary(folder: Path, canary: Path, block: str = "") -> None:
    """Write a canary of the adapter in `folder` to the folder `canary`. It is zero outside of `block`."""
    raw_header, entries = _header(folder)
    rng = random.Random(0)
    values = [rng.choice((-0.05, 0.05)) for _ in range(_NOISE_VALUES)]
    noise = {dtype: b"".join(map(encode, values)) for dtype, encode in _ENCODINGS.items()}
    canary.mkdir(exist_ok=True)  # an engine that died may have left it
    shutil.copyfile(folder / CONFIG_FILE, canary / CONFIG_FILE)
    with (canary / WEIGHTS_FILE).open("wb") as file:
        file.write(raw_header)
        for name, entry in entries.items():
            start, end = entry["data_offsets"]
            pattern = noise[entry["dtype"]] if block in ("", _block(name)) else b"\0"
            repeats = (end - start) // len(pattern) + 1
            file.seek(len(raw_header) + start)
            file.write((pattern * repeats)[: end - start])


def had_effect(base: list[float], with_canary: list[float], base_again: list[float]) -> bool:
    """Return whether the canary moved the logprobs of `PROMPTS` by more than noise does.

    In 16 bits logprobs move with the batch, so the effect must stand out from a repeat's difference.
    """

    def distance_from_base(logprobs: list[float]) -> float:
        return max(abs(a - b) for a, b in zip(base, logprobs, strict=True))

    return distance_from_base(with_canary) > max(_LEAST_EFFECT, 3 * distance_from_base(base_again))


def _block(tensor: str) -> str:
    """Return the part of a tensor's name that follows its layer's number."""
    found = _BLOCK.search(tensor)
    return found[1] if found else ""


def _header(folder: Path) -> Header:
    header = read_header(folder / WEIGHTS_FILE)
    if header is None or any(entry["dtype"] not in _ENCODINGS for entry in header.tensors.values()):
        raise InputError("The adapter is not a safetensors file of 16- or 32-bit floats.")
    return header
