"""Sets up logging: text for a terminal, and JSON lines for a service whose output goes anywhere else."""

import json
import logging
import os
import sys
from datetime import UTC, datetime
from typing import Any, TextIO

from judgeloop_common.packages import PACKAGES
from judgeloop_common.redaction import mask, mask_known

LEVEL_VARIABLE = "JUDGELOOP_LOG_LEVEL"

_CONNECTION_LOGGERS = ("judgeloop_client.replicas", "judgeloop_judge.backends.api")
"""They note each connection made. That belongs in a service's log, and would clutter a command's output."""

_trace = logging.getLogger("judgeloop.trace")


def configure_logs(service: str | None = None) -> None:
    """Log to standard error with secrets masked. A service gives its name, and a command gives none."""
    if service:  # whose output is kept in the run folder
        sys.stdout = _without_known_secrets(sys.stdout)
    sys.stderr = _without_known_secrets(sys.stderr)
    handler = logging.StreamHandler()
    if service and not sys.stderr.isatty():
        handler.setFormatter(_JsonFormatter(service))
    else:
        handler.setFormatter(_TextFormatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    level = logging.getLevelNamesMapping().get(os.environ.get(LEVEL_VARIABLE, "").upper(), logging.INFO)
    for package in PACKAGES:
        logging.getLogger(package).setLevel(level)
    for name in _CONNECTION_LOGGERS:
        logging.getLogger(name).setLevel(logging.WARNING if level == logging.INFO and not service else level)


def trace(sample: str, event: str, **fields: object) -> None:
    """Log one stage of a sample's way, under the id by which all three services know the sample."""
    _trace.debug("%s %s", sample, event, extra={"fields": {"sample": sample, "event": event, **fields}})


class _MaskedStream:
    """Masks known secrets in what bypasses the log: tracebacks, a user's prints, vLLM's list of its flags."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(mask_known(text) if isinstance(text, str) else text)  # click tries bytes
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _without_known_secrets(stream: Any) -> Any:
    return stream if isinstance(stream, _MaskedStream) else _MaskedStream(stream)


class _TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return mask(super().format(record))


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": mask(record.getMessage()),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = mask(self.formatException(record.exc_info))
        return json.dumps(line)
