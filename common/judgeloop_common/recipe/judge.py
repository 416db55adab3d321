"""The recipe's `judge` section."""

from judgeloop_common.recipe.base import Listener


class JudgeConfig(Listener):
    url: str | None = None
    """A judge that is already running: its HTTP URL, or HOST:PORT of its gRPC side."""
