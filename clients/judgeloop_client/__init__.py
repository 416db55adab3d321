"""Clients of judgeloop's services. The names exported here are the public Python API."""

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

from judgeloop_client.judge import AsyncJudgeClient, JudgeClient, Verdict
from judgeloop_client.rewards import trl_reward, verl_reward, verl_reward_async
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

if TYPE_CHECKING:
    from judgeloop_client.trainer import RunStatus, TrainerClient

__all__ = [
    "AsyncJudgeClient",
    "InputError",
    "JudgeClient",
    "JudgeloopError",
    "RunStatus",
    "TrainerClient",
    "UnavailableError",
    "Verdict",
    "trl_reward",
    "verl_reward",
    "verl_reward_async",
]

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name: str) -> Any:
        """Import the trainer's client on first use, since it needs gRPC and the judge's clients do not."""
        if name not in ("RunStatus", "TrainerClient"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        if importlib.util.find_spec("judgeloop_client.trainer") is None:
            raise ImportError(f"{name} is not part of judgeloop-client. Install judgeloop itself.")
        return getattr(importlib.import_module("judgeloop_client.trainer"), name)
