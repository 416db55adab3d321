"""Proves that a reload changes the weights in vLLM, which only warns of tensors that it leaves out.

In 16 bits a step at a low learning rate moves logprobs by less than rounding does, so no probe can show this.
"""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from judgeloop_rollout.engines.vllm.client import RefusedError, VllmClient
from judgeloop_rollout.tensor_files import read_header

_TENSORS_PER_FILE = 16
_EXCERPT_BYTES = 2**16

Excerpts = dict[tuple[str, str], bytes]
"""The first bytes of some tensors, by name and dtype."""


class ReloadCheck:
    """Compares vLLM's checksums around the first reload whose files differ from those of the one before."""

    def __init__(self, client: VllmClient) -> None:
        self._client = client
        self._is_proven = False
        self._loaded: Excerpts = {}

    @asynccontextmanager
    async def watching(self, folder: Path) -> AsyncIterator[None]:
        """Raise `RefusedError` if the block, which reloads from `folder`, leaves every weight as it was."""
        earlier = self._loaded
        self._loaded = {} if self._is_proven else await asyncio.to_thread(_read_excerpts, folder)
        if all(earlier[key] == self._loaded[key] for key in earlier.keys() & self._loaded.keys()):
            yield
            return
        before = await self._checksums()
        yield
        if await self._checksums() == before:
            raise RefusedError("It reported success, but none of its weights changed.")
        self._is_proven = True

    async def _checksums(self) -> object:
        reply = await self._client.post("/weight_checker", {"action": "checksum"}, timeout=None)
        return json.loads(reply)["checksums"]


def _read_excerpts(folder: Path) -> Excerpts:
    excerpts = {}
    for path in folder.glob("model*.safetensors"):
        if (header := read_header(path)) is None:
            continue
        names = sorted(header.tensors)
        with path.open("rb") as file:
            for name in names[:: max(len(names) // _TENSORS_PER_FILE, 1)]:
                entry = header.tensors[name]
                start, end = entry["data_offsets"]
                file.seek(len(header.raw) + start)
                excerpts[name, entry["dtype"]] = file.read(min(end - start, _EXCERPT_BYTES))
    return excerpts
