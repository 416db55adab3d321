"""The version of each stored format. Raising one needs a tested migration from the one before."""

from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError

RUN_FOLDER = 1
ROLLOUT_LOG = 1
CHECKPOINT = 1
OVERSIGHT = 1
"""Of each line in alarms.jsonl and second_opinions.jsonl."""


def require_known(stored: dict[str, Any], newest: int, path: Path) -> None:
    if stored["format_version"] > newest:
        raise InputError(
            f"{path} has format {stored['format_version']}, but this judgeloop reads {newest}. Upgrade it."
        )
