"""An asyncio gRPC channel to one service."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from judgeloop_client.connection import bearer_metadata, grpc_address, translate_errors
from judgeloop_common.rpc import CHANNEL_OPTIONS


class ServiceChannel:
    """Connects at the first call, so the service need not be up when the client is made."""

    def __init__(self, service: str, address: str, token: str | None = None) -> None:
        self.address = address
        self.metadata = bearer_metadata(token)
        self._service = service
        self._channel: grpc.aio.Channel | None = None
        self._connecting = asyncio.Lock()

    @asynccontextmanager
    async def call(self) -> AsyncIterator[grpc.aio.Channel]:
        """The channel for one call, whose errors leave the block as `JudgeloopError`."""
        async with self._connecting:
            if self._channel is None:
                target = await asyncio.to_thread(grpc_address, self._service, self.address)
                self._channel = grpc.aio.insecure_channel(target, CHANNEL_OPTIONS)
        with translate_errors(self._service, self.address):
            yield self._channel

    async def close(self) -> None:
        if self._channel is not None:
            await self._channel.close()
            self._channel = None
