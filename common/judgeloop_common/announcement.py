"""The file in which a service says where it listens."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from judgeloop_common.files import write_atomically

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Announcement:
    service: str
    http_url: str
    grpc_address: str

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, json.dumps({"format_version": FORMAT_VERSION} | asdict(self)) + "\n")

    @classmethod
    def read(cls, path: Path) -> Self | None:
        try:
            fields = json.loads(path.read_text())
        except FileNotFoundError:
            return None
        return cls(fields["service"], fields["http_url"], fields["grpc_address"])
