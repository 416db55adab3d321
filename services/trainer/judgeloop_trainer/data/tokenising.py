"""One source's files as a table of tokenised rows, made a batch at a time."""

import hashlib
import json
import logging
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from judgeloop_common.recipe.data import DataConfig, Source
from judgeloop_trainer.data.cache import SCHEMA, cached_table
from judgeloop_trainer.data.formats import blaming, read_records
from judgeloop_trainer.data.prompts import Prompt, PromptBuilder

if TYPE_CHECKING:
    from judgeloop_trainer.tokenizer import PolicyTokenizer

log = logging.getLogger(__name__)

_BATCH_CHARACTERS = 2**20
_PROGRESS_SECONDS = 30

Draft = dict[str, Any]
"""A row of the cache's schema, with its `rendered` text, and so far without `length`."""


def tokenised_table(
    files: dict[str, Path], source: Source, data: DataConfig, tokenizer: "PolicyTokenizer"
) -> pa.Table:
    settings = [data.row_format(source).model_dump(), source.task, source.limit, data.chat_template_args]
    drafts = islice(_drafts(files, source, data, tokenizer), source.limit)
    batches = (_tokenised(batch, tokenizer) for batch in iter(lambda: _next_batch(drafts), []))
    return cached_table(files.values(), [settings, tokenizer.fingerprint], batches)


def _drafts(
    files: dict[str, Path], source: Source, data: DataConfig, tokenizer: "PolicyTokenizer"
) -> Iterator[Draft]:
    builder = PromptBuilder(data.row_format(source))
    report_at = time.monotonic() + _PROGRESS_SECONDS
    for file, (name, path) in enumerate(files.items()):
        for number, record in read_records(name, path, builder.expected_columns):
            with blaming(name, number):
                draft = _draft(builder.build(record), source, data, tokenizer)
            yield draft | {"file": file, "number": number}
            if time.monotonic() > report_at:
                log.info("Tokenising %s: at row %d", name, number)
                report_at = time.monotonic() + _PROGRESS_SECONDS


def _draft(prompt: Prompt, source: Source, data: DataConfig, tokenizer: "PolicyTokenizer") -> Draft:
    texts = {
        "task": source.task or prompt.task,
        "prompt": prompt.text,
        "reference": prompt.reference,
        "extra": json.dumps(prompt.extra, ensure_ascii=False, sort_keys=True),
        "rendered": tokenizer.render(prompt.messages, data.chat_template_args),
    }
    # Hashing also finds text that cannot be encoded, while its row is still known.
    digest = hashlib.sha256("\0".join(text or "" for text in texts.values()).encode()).digest()
    ids = tokenizer.encode_if_quoting(prompt.messages, data.chat_template_args)
    is_plain = prompt.messages == [{"role": "user", "content": prompt.text}]
    messages = None if is_plain else json.dumps(prompt.messages, ensure_ascii=False)
    return {**texts, "digest": digest, "prompt_ids": ids, "messages": messages}


def _next_batch(drafts: Iterator[Draft]) -> list[Draft]:
    batch, size = [], 0
    while size < _BATCH_CHARACTERS and (draft := next(drafts, None)):
        batch.append(draft)
        size += len(draft["rendered"]) + len(draft["extra"]) + len(draft["reference"] or "")
    return batch


def _tokenised(batch: list[Draft], tokenizer: "PolicyTokenizer") -> pa.RecordBatch:
    for row, encoded in zip(batch, tokenizer.encode([draft["rendered"] for draft in batch]), strict=True):
        ids = np.array(row["prompt_ids"] or encoded, dtype="<i4")
        digest = hashlib.sha256(row["digest"] + ids.tobytes()).digest()[:16]
        row.update(prompt_ids=ids, length=len(ids), digest=digest)
    return pa.RecordBatch.from_pylist(batch, SCHEMA)
