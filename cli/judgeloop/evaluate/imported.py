"""Answers or episodes from anywhere, written once as a file like those of `infer`."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

from judgeloop.audit.labelled import RowReader
from judgeloop_common.errors import InputError, JudgeloopError, cause_of
from judgeloop_common.images import DEFAULT_MAX_PIXELS
from judgeloop_common.recipe.data import DataConfig, RowFormat, Source
from judgeloop_judge.api import likely_tokens
from judgeloop_store.data.cells import plain
from judgeloop_store.data.columns import by_column_name, column_name
from judgeloop_store.data.formats import blaming, read_records
from judgeloop_store.data.image_cells import load_images
from judgeloop_store.data.locations import find_files
from judgeloop_store.data.messages import from_sharegpt, read_messages, with_calls_as_text, with_plain_calls
from judgeloop_store.data.original_cells import original_cells
from judgeloop_store.data.prompts import Prompt, PromptBuilder
from judgeloop_store.images import ContextImage, store_image_files
from judgeloop_store.results import (
    Line,
    appending,
    content_digest,
    file_digest,
    image_folder,
    is_result_file,
    read_lines,
)
from judgeloop_trainer.api import transcript

log = logging.getLogger(__name__)

_SUFFIX = ".outputs.jsonl"
_CONVERSATIONS = ("messages", "conversations", "conversation")


class Importer:
    """Reads files of answers in the layouts that `audit` reads. A recipe's rows complete their questions."""

    def __init__(self, data: DataConfig | None, columns: Mapping[str, str], *, episodes: bool) -> None:
        """With `episodes`, the answer is all of a conversation from the assistant's first turn on."""
        self._data = data
        self._columns = columns
        self._episodes = episodes
        self._pixels = data.max_image_pixels if data else DEFAULT_MAX_PIXELS
        self._sources = (data.val or data.train) if data else []
        self._known: dict[str, list[Line]] | None = None

    def as_outputs(self, path: Path) -> Path:
        """Return a file of `infer` as it is. For any other, write NAME.outputs.jsonl and return that."""
        if is_result_file(path):
            return path
        outputs = path.with_name(Path(path.name.removesuffix(".gz")).stem + _SUFFIX)
        lines = list(self._lines(path, image_folder(outputs)))
        if not lines:
            raise InputError(f"{path} has no answers.")
        # Origins are left out, since they hold the path as it was typed.
        content = content_digest([line | {"origin": None} for line in lines])
        settings = {"model": path.name, "adapter": None, "rows": len(lines), "samples": 1}
        with appending(
            outputs, "outputs", settings | {"file": file_digest(path), "content": content}
        ) as file:
            for line in lines[sum(1 for _ in read_lines(outputs, "outputs")) :]:
                file.append(line)
        return outputs

    def _lines(self, path: Path, images: Path) -> Iterator[Line]:
        read = self._episodes_in if self._episodes else self._answers_in
        for number, (own, origin, response, files) in enumerate(read(path)):
            question = self._completed(own | _image_names(files, images))
            yield {
                "row": number,
                "sample": 0,
                "key": content_digest({key: question[key] for key in question.keys() - {"original"}}),
                "response": response,
                "tokens": likely_tokens(response),
                "truncated": False,
                "origin": origin,
                **question,
            }

    def _answers_in(self, path: Path) -> Iterator[tuple[Line, str, str, list[bytes]]]:
        """Yield each answer's question, origin, text and prompt's images."""
        formats = [self._data.row_format(source) for source in self._sources if self._data] or [RowFormat()]
        for group in RowReader(formats, self._columns, self._pixels).answered(str(path), path):
            for response in group.responses:
                question = {
                    "task": group.task,
                    "prompt": group.prompt,
                    "reference": group.reference,
                    "extra": json.loads(response.extra_json),
                    "original": group.original,
                }
                yield question, response.origin, response.text, group.read_images()

    def _episodes_in(self, path: Path) -> Iterator[tuple[Line, str, str, list[bytes]]]:
        names = [column_name(self._columns["messages"])] if "messages" in self._columns else _CONVERSATIONS
        builder = PromptBuilder(RowFormat())
        for number, record in read_records(str(path), path, names):
            with blaming(str(path), number):
                fields = by_column_name(plain(record))
                if (name := next(filter(fields.__contains__, names), None)) is None:
                    raise InputError(
                        f"it has no `{names[0]}`. For another name, give --column messages=NAME."
                    )
                cell = fields.pop(name)
                messages = with_plain_calls(read_messages(from_sharegpt(cell) or cell))
                first = next((at for at, each in enumerate(messages) if each["role"] == "assistant"), 0)
                if not first:
                    raise InputError("an episode needs a prompt, and then a message of the assistant's.")
                opening = fields | {"prompt": messages[:first]}
                prompt = builder.build(opening)
                played = transcript(
                    [each | {"content": with_calls_as_text(each)} for each in messages[first:]]
                )
                images = load_images(prompt.images, path.parent, self._pixels)
            yield _question(opening, prompt, None), f"{path}, row {number}", played, images

    def _completed(self, own: Line) -> Line:
        """Return the recipe's validation row with this prompt, if just one agrees with what the file says."""
        if self._known is None:
            self._known = self._validation_rows(self._data) if self._data else {}
        fitting = [row for row in self._known.get(own["prompt"], ()) if _agrees(own, row)]
        if not fitting or any(row != fitting[0] for row in fitting):
            tasks = {source.task for source in self._sources}
            return own | {"task": (tasks.pop() if len(tasks) == 1 else None) or own["task"]}
        return fitting[0]

    def _validation_rows(self, data: DataConfig) -> dict[str, list[Line]]:
        by_prompt = defaultdict(list)
        try:
            for source in data.val or ():
                found = find_files(source.path, source.subset, data.split_names(source))
                files = (self._rows_in(source, *named) for named in found.items())
                for row in islice(chain.from_iterable(files), source.limit):
                    by_prompt[row["prompt"]].append(row)
        except JudgeloopError as error:
            log.warning("The answers are judged without the rows of data.val: %s", error)
            return {}
        return by_prompt

    def _rows_in(self, source: Source, name: str, path: Path) -> Iterator[Line]:
        assert self._data
        builder = PromptBuilder(self._data.row_format(source))
        for number, record in read_records(name, path, builder.expected_columns):
            with blaming(name, number):
                prompt = builder.build(record)
                files = load_images(prompt.images, path.parent, self._pixels)
            yield _question(record, prompt, source.task) | _image_names(files, None)


def _question(record: Mapping[str, Any], prompt: Prompt, task: str | None) -> Line:
    return {
        "task": task or prompt.task,
        "prompt": prompt.text,
        "reference": prompt.reference,
        "extra": prompt.extra,
        "original": original_cells(record, prompt),
    }


def _agrees(own: Line, row: Line) -> bool:
    """The file may lack any of the row's fields but its images, and have more of its own."""
    tasks = (row["task"], row["original"].get("task"), row["original"].get("data_source"))
    return (
        own.get("images") == row.get("images")
        and own["task"] in (None, *tasks)
        and own["reference"] in (None, row["reference"])
        and all(row["extra"].get(name, value) == value for name, value in own["extra"].items())
    )


def _image_names(files: list[bytes], folder: Path | None) -> Line:
    """Return a line's `images`, if it has any, and store them if there is a folder."""
    images = list(map(partial(ContextImage.of, expansion=[], image_token=0), files))
    try:
        if folder:
            store_image_files(images, folder)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {cause_of(error)}.") from None
    return {"images": [image.name for image in images]} if images else {}
