"""A folder of images, each stored once under its hash, for a log or a file of outputs to name."""

import hashlib
import re
import uuid
from pathlib import Path

from judgeloop_common.errors import InputError
from judgeloop_common.files import sync

IMAGES = "images"
"""The folder beside the logs."""

_NAME = re.compile(r"[0-9a-f]{32}\.(png|jpeg)")


def image_path(folder: Path, name: str) -> Path:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r:.60} is not the name of an image in {folder}.")
    return folder / name


def store_image(path: Path, file: bytes) -> None:
    """Whole and on disk before it has its name, so that a crash leaves no line that names half an image."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(file)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_image(path: Path) -> bytes:
    try:
        file = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read the image {path}: {error.strerror}. Restore it from a copy.") from None
    if not hashlib.sha256(file).hexdigest().startswith(path.stem):
        raise InputError(f"The image {path} has changed. Restore it from a copy.")
    return file
