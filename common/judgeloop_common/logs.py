"""Logs: text for a terminal, and JSON lines for a service whose output goes anywhere else."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

LEVEL_VARIABLE = "JUDGELOOP_LOG_LEVEL"
_PACKAGES = (
    "judgeloop",
    *(f"judgeloop_{part}" for part in ("client", "common", "judge", "rollout", "trainer")),
)

_trace = logging.getLogger("judgeloop.trace")


def configure_logs(service: str | None = None) -> None:
    handler = logging.StreamHandler()
    if service and not sys.stderr.isatty():
        handler.setFormatter(_JsonFormatter(service))
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logging.basicConfig(handlers=[handler], force=True)
    level = logging.getLevelNamesMapping().get(os.environ.get(LEVEL_VARIABLE, "").upper(), logging.INFO)
    for package in _PACKAGES:
        logging.getLogger(package).setLevel(level)


def trace(sample: str, event: str, **fields: object) -> None:
    """One stage of a sample's way, under the id that all three services know it by."""
    _trace.debug("%s %s", sample, event, extra={"fields": {"sample": sample, "event": event, **fields}})


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)
