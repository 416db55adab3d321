"""Clients of judgeloop's services. The names exported here are the public Python API."""

from judgeloop_client.judge import AsyncJudgeClient, JudgeClient, Verdict
from judgeloop_client.rewards import trl_reward, verl_reward, verl_reward_async
from judgeloop_client.trainer import RunStatus, TrainerClient
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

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
