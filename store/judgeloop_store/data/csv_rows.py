"""Tables of text, as spreadsheets export them."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_store.data.columns import column_name
from judgeloop_store.data.text import MAX_ROW_CHARACTERS, RowError

_DELIMITERS = ",;\t|"
_HEADER_LINES = 20
_ALSO_IN_TITLES = {"task", "data_source", "reference"}
_EXCEL_HINT = re.compile(r'"?sep=.?"?\s*', re.IGNORECASE)
_STRAY_QUOTE = (
    "a quote at the start of a cell joins it to lines that look like rows of their own. "
    'Put that cell in quotes and write its own as "", or save the file as JSON Lines.'
)


def read_csv(lines: Iterator[str], expected: Collection[str]) -> Iterator[tuple[int, Any]]:
    """Yield the rows under the header, numbered as a spreadsheet shows them."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    head = list(islice(lines, _HEADER_LINES))
    if not "".join(head).strip():
        return
    start, delimiter = _find_header(head, expected)
    # A header typed as "a, b" has rows typed that way, too.
    spaced = f"{delimiter} " in head[start]
    table = csv.reader(chain(head[start:], lines), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = start
    try:
        header = [name.strip() for name in next(table)]
        number += 1
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise RowError(number, f"two columns are called `{repeated[0]}`. Rename one.")
        for number, cells in enumerate(table, start + 2):
            if delimiter == "\t" and _could_be_several_rows(cells):
                raise RowError(number, _STRAY_QUOTE)
            cells = [cell.strip() for cell in cells]
            if any(cells) and cells != header:  # joined exports repeat it
                yield number, _named(header, cells, number, delimiter)
    except csv.Error as error:
        raise RowError(
            number + 1, f'this is not valid CSV ({error}). Close each quote, and write one in a cell as "".'
        ) from None


def _find_header(head: list[str], expected: Collection[str]) -> tuple[int, str]:
    """Find the first line that names the most expected columns, and its delimiter. Any above are a title.

    A title may name a column, as "Task,math" or a lone "Prompt" does. Below any other line that names one,
    and inside a quoted cell, a line is data whatever it looks like.
    """
    candidates: list[tuple[int, int, int, int, str]] = []
    is_settled = False
    for start, line in enumerate(head):
        is_in_cell = "".join(head[:start]).count('"') % 2
        if is_settled or (is_in_cell and any(known for known, *_ in candidates)):
            break
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                named = {column_name(cell) for cell in cells} & set(expected)
                is_settled |= bool(named - _ALSO_IN_TITLES) and sum(map(bool, cells)) > 1
                # Ties go to the earlier line, then to more cells, then to the more usual delimiter.
                candidates.append((len(named), -start, len(cells), -_DELIMITERS.index(delimiter), delimiter))
    known, start, _, _, delimiter = max(candidates, default=(0, 0, 0, 0, ""))
    if not known:
        first = next(line.strip() for line in head if line.strip() and not _EXCEL_HINT.fullmatch(line))
        raise InputError(
            f"no header names any of {', '.join(sorted(expected))}. The file begins {first[:80]!r}. "
            "Add a header, or say which column is the prompt: data.fields.prompt=COLUMN."
        )
    return -start, delimiter


def _could_be_several_rows(cells: list[str]) -> bool:
    """Spreadsheets quote a TSV's cells, but most scripts do not, and to them a quote is text."""
    lines = [line for line in "\t".join(cells).split("\n") if line.strip()]
    return len(lines) > 1 and len({line.count("\t") for line in lines}) == 1


def _named(header: list[str], cells: list[str], number: int, delimiter: str) -> dict[str, str]:
    width = max(index for index, name in enumerate(header, 1) if name)
    if any(cells[width:]) or len(cells) < width:
        raise RowError(
            number,
            f"it has {len(cells)} cells and the header has {width}. "
            f"Put quotes around a cell that holds {delimiter!r} or a line break.",
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name and cell}
