"""One source's files as a table of tokenised rows, made a batch at a time."""

import hashlib
import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from judgeloop_common import clock
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.data import DataConfig, Source
from judgeloop_store.data.assistant_turns import tokenise_example
from judgeloop_store.data.cache import SCHEMA, NamedImages, cached_table
from judgeloop_store.data.examples import ExampleBuilder, is_learnt
from judgeloop_store.data.formats import blaming, read_records
from judgeloop_store.data.image_cells import load_images
from judgeloop_store.data.instructions import environment_columns
from judgeloop_store.data.messages import with_calls_as_text
from judgeloop_store.data.original_cells import original_cells
from judgeloop_store.data.prompts import Prompt, PromptBuilder, judged_text
from judgeloop_store.data.rendering import Chat, chat_for
from judgeloop_store.images import ContextImage, ImageTable

if TYPE_CHECKING:
    from judgeloop_store.tokenizer import PolicyTokenizer

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 2**20
_IMAGE_BYTES_PER_CHARACTER = 16
_PROGRESS_SECONDS = 30

Draft = dict[str, Any]
"""A draft is a row of the cache's schema that also has its `rendered` text, and has no `length` yet."""


def tokenised_table(
    files: dict[str, Path],
    source: Source,
    data: DataConfig,
    tokenizer: "PolicyTokenizer",
    recipe: Recipe | None,
    *,
    with_answers: bool = False,
) -> pa.Table:
    """Return a source's table, from the cache if possible. `recipe` says which rows have an environment.

    `with_answers` makes supervised examples of the rows.
    """
    settings: list[Any] = [
        data.row_format(source).model_dump(),
        source.task,
        source.limit,
        data.chat_template_args,
        with_answers,
    ]
    if recipe and recipe.environments:
        settings += [
            {name: each.kind for name, each in recipe.environments.items()},
            list(recipe.judge.tasks),
        ]
    builder = (ExampleBuilder if with_answers else PromptBuilder)(
        data.row_format(source), lambda task: environment_columns(recipe, source.task or task)
    )
    named = NamedImages(list(files.values()))
    drafts = islice(_drafts(files, builder, source, data, tokenizer, named), source.limit)
    batches = (
        pa.RecordBatch.from_pylist(batch, SCHEMA) if with_answers else _tokenised(batch, tokenizer)
        for batch in iter(lambda: _next_batch(drafts), [])
    )
    return cached_table(named, [settings, data.max_image_pixels, tokenizer.fingerprint], batches)


def _drafts(
    files: dict[str, Path],
    builder: PromptBuilder,
    source: Source,
    data: DataConfig,
    tokenizer: "PolicyTokenizer",
    named: NamedImages,
) -> Iterator[Draft]:
    report_at = clock.now() + _PROGRESS_SECONDS
    for file, (name, path) in enumerate(files.items()):
        for number, record in read_records(name, path, builder.expected_columns):
            with blaming(name, number):
                prompt, image_table = builder.build(record), ImageTable()
                if prompt.images:
                    tokenizer.require_vision()
                image_files = load_images(
                    prompt.images, path.parent, data.max_image_pixels, partial(named.note, file)
                )
                images = [image_table.add(tokenizer.context_image(each)) for each in image_files]
                if isinstance(builder, ExampleBuilder):
                    draft = _example(prompt, images, source, data, tokenizer)
                else:
                    draft = _draft(prompt, images, source, data, tokenizer)
                    draft["original"] = json.dumps(original_cells(record, prompt))
            yield draft | {"file": file, "number": number}
            if clock.now() > report_at:
                log.info("Tokenising %s: at row %d", name, number)
                report_at = clock.now() + _PROGRESS_SECONDS


def _draft(
    prompt: Prompt,
    images: list[ContextImage],
    source: Source,
    data: DataConfig,
    tokenizer: "PolicyTokenizer",
) -> Draft:
    """Render and hash one row.

    If `prompt.literal` gives the same row, the draft's `is_literal` is set. If it gives another, that one is
    drafted too, as its `literal`.
    """

    def drafted(row: Prompt, text: str, chat: Chat) -> Draft:
        texts = {
            "task": source.task or row.task,
            "prompt": text,
            "reference": row.reference,
            "extra": json.dumps(row.extra, ensure_ascii=False, sort_keys=True),
            "rendered": tokenizer.render(chat.messages, chat.template_args),
        }
        # Hashing also finds text that cannot be encoded, while its row is still known.
        hashed = [*(text or "" for text in texts.values()), *(image.name for image in images)]
        digest = hashlib.sha256("\0".join(hashed).encode()).digest()
        ids = tokenizer.encode_if_quoting(chat.messages, chat.template_args)
        if images:
            ids = tokenizer.with_images(ids or tokenizer.encode([str(texts["rendered"])])[0], images)
        return {**texts, "digest": digest, "prompt_ids": ids}

    chat = chat_for(prompt, data.chat_template_args, tokenizer)
    draft = drafted(prompt, prompt.text, chat)
    is_plain = chat.messages == [{"role": "user", "content": prompt.text}]
    draft["messages"] = None if is_plain else json.dumps(chat.messages, ensure_ascii=False)
    draft["images"] = [{"name": image.name, "ids": image.ids, "file": image.file} for image in images]
    if literal := prompt.literal:
        literal_chat = Chat(literal.messages, data.chat_template_args)
        text = judged_text(literal.messages)
        draft["is_literal"] = literal_chat == chat and text == prompt.text
        if not draft["is_literal"]:
            with suppress(InputError):  # no run has begun on a row that the template refuses
                draft["literal"] = drafted(literal, text, literal_chat)
    return draft


def _example(
    example: Prompt,
    images: list[ContextImage],
    source: Source,
    data: DataConfig,
    tokenizer: "PolicyTokenizer",
) -> Draft:
    """Return a supervised row as the cache holds it. Its `prompt` and `answer` are texts for the page."""
    first = next(number for number, message in enumerate(example.messages) if is_learnt(message))
    prompt, rest = replace(example, messages=example.messages[:first]), example.messages[first:]
    answer = replace(example, messages=rest).text if rest[1:] else str(with_calls_as_text(rest[0]))
    task = source.task or example.task
    digest = hashlib.sha256(f"{task}\0{prompt.text}\0{answer}".encode())  # which finds half a character
    found = tokenise_example(chat_for(example, data.chat_template_args, tokenizer), images, tokenizer)
    for ids in (found.prompt_ids, found.tokens, *(turn.given for turn in found.turns)):
        digest.update(len(ids).to_bytes(4) + ids.astype("<i4").tobytes())
    return {
        "task": task,
        "prompt": prompt.text,
        "reference": None,
        "extra": "{}",
        "rendered": prompt.text + answer,
        "prompt_ids": found.prompt_ids,
        "answer": answer,
        "answer_ids": found.tokens,
        "turns": [vars(turn) for turn in found.turns] if found.turns[1:] else [],
        "images": [{"name": image.name, "ids": image.ids, "file": image.file} for image in images],
        "length": found.length,
        "digest": digest.digest()[:16],
    }


def _next_batch(drafts: Iterator[Draft]) -> list[Draft]:
    batch, size = [], 0
    while size < _BATCH_CHARACTERS and (draft := next(drafts, None)):
        batch.append(draft)
        size += len(draft["rendered"]) + len(draft["extra"]) + len(draft["reference"] or "")
        size += sum(len(image["file"]) for image in draft["images"]) // _IMAGE_BYTES_PER_CHARACTER
    return batch


def _tokenised(batch: list[Draft], tokenizer: "PolicyTokenizer") -> pa.RecordBatch:
    drafts = [*batch, *(row["literal"] for row in batch if "literal" in row)]
    for row, encoded in zip(drafts, tokenizer.encode([draft["rendered"] for draft in drafts]), strict=True):
        ids = np.array(row["prompt_ids"] or encoded, dtype="<i4")
        digest = hashlib.sha256(row["digest"] + ids.tobytes()).digest()[:16]
        row.update(prompt_ids=ids, length=len(ids), digest=digest)
    for row in batch:
        literal = row if row.get("is_literal") else row.get("literal", {})
        row["literal_digest"] = literal.get("digest")
    return pa.RecordBatch.from_pylist(batch, SCHEMA)
