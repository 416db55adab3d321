"""Rows that a program holds, as a file that a run can read, and resume from."""

import base64
import hashlib
import io
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.data import Source


def holds_rows(value: Any) -> bool:
    """Tell a table or a list of rows from the sources that a recipe may name."""
    if isinstance(value, list | tuple):
        return any(isinstance(each, Mapping) and not _is_source(each) for each in value)
    return hasattr(value, "to_parquet")


def write_rows(rows: Any, split: str, folder: Path) -> Path:
    """Write the rows to a file that is named by its content."""
    file = folder / (f"{split}.jsonl" if isinstance(rows, list | tuple) else f"{split}.parquet")
    try:
        if isinstance(rows, list | tuple):
            _write_lines(rows, file)
        else:
            rows.to_parquet(file)
    except (TypeError, ValueError, OSError) as error:
        raise InputError(f"The rows of data.{split} cannot be saved: {summarize(error)}") from None
    with file.open("rb") as written:
        digest = hashlib.file_digest(written, "sha256").hexdigest()[:12]
    return file.rename(file.with_stem(f"{split}-{digest}"))


def _is_source(value: Mapping[str, Any]) -> bool:
    return "path" in value and value.keys() <= Source.model_fields.keys()


def _write_lines(rows: Sequence[Mapping[str, Any]], file: Path) -> None:
    """Every line gets every column, as in a table, so that a reward function can name any of them."""
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise TypeError(f"row {number} is a {type(row).__name__}, not a dictionary.")
    blank = dict.fromkeys(column for row in rows for column in row)
    with file.open("w", encoding="utf-8") as lines:
        for row in rows:
            lines.write(json.dumps({**blank, **row}, default=_as_json) + "\n")


def _as_json(cell: Any) -> Any:
    from PIL import Image

    if isinstance(cell, Image.Image):
        cell.save(png := io.BytesIO(), "PNG")
        return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    if isinstance(cell, Path):
        return str(cell.absolute())  # an image's relative path would start from the data file
    if hasattr(cell, "tolist"):
        return cell.tolist()
    raise TypeError(f"JSON cannot hold a cell of the type {type(cell).__name__}.")
