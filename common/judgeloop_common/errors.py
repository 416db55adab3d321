"""Errors that are shown to users as one message, and the exit codes that go with them."""

import importlib.util

from judgeloop_common.redaction import mask

MESSAGE_PREFIX = "error: "


class JudgeloopError(Exception):
    """An error that says what was wrong, where, and what to do next. It is printed without a traceback."""

    exit_code = 1

    def __str__(self) -> str:
        """Return the message with its secrets masked, since it goes to logs, the summary and the mirror."""
        return mask(super().__str__())


class InputError(JudgeloopError):
    """The recipe, data, environment or request is wrong, so trying again cannot help."""

    exit_code = 2


class UnavailableError(JudgeloopError):
    """Something that was needed is down, so trying again may help."""

    exit_code = 75  # EX_TEMPFAIL


class StillStartingError(UnavailableError):
    """A service answers, but has not loaded its model yet. Waiting for it is not an outage."""


def require_extra(extra: str, module: str, purpose: str) -> None:
    """Raise `InputError` with installation advice if `module` is missing, before an import can fail."""
    if importlib.util.find_spec(module) is None:
        raise InputError(
            f"{purpose} needs {module}, which is not installed. "
            f"Install judgeloop again as you did before, with its `{extra}` extra: judgeloop[{extra}]."
        )


def summarize(error: BaseException) -> str:
    """Return the first line of a library's exception, with its secrets masked."""
    lines = str(error).strip().splitlines()
    return mask(lines[0]) if lines else type(error).__name__


def cause_of(error: OSError) -> str:
    """Return the system's message without the path, or a library's own if it gives no error number."""
    return error.strerror or summarize(error)
