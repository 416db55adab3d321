"""Clients of judgeloop's services. The names exported here are the public Python API."""

from judgeloop_client.trainer import RunStatus, TrainerClient
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

__all__ = ["InputError", "JudgeloopError", "RunStatus", "TrainerClient", "UnavailableError"]
