"""Env files: the shell files of `export NAME="value"` lines in which users keep their keys."""

import io
import os
from pathlib import Path

from dotenv import dotenv_values

from judgeloop_common.files import read_text


def load_env_file(path: Path) -> None:
    """Set the file's variables in this process, and so in the services that it starts."""
    values = dotenv_values(stream=io.StringIO(read_text(path, "env file")))
    os.environ.update({name: value for name, value in values.items() if value is not None})
