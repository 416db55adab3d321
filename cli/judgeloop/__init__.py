"""The `judgeloop` command, and `judgeloop.train` for scripts and notebooks."""

from typing import TYPE_CHECKING, Any

from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError

if TYPE_CHECKING:
    from judgeloop.python_api.training import Run, train

__all__ = ["InputError", "JudgeloopError", "Run", "UnavailableError", "train"]


def __getattr__(name: str) -> Any:
    """Import the Python API when it is first used, so that the command does not pay for it."""
    if name not in __all__:
        raise AttributeError(f"module 'judgeloop' has no attribute {name!r}")
    from judgeloop.python_api import training

    return getattr(training, name)
