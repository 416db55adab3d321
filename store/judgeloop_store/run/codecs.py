"""The stored form of groups, samples and verdicts.

Every key is spelt out here, so a class's fields can be renamed without changing what is on disk.
docs/run-folder.md describes the format. A decoder raises `KeyError`, `TypeError` or `ValueError` on a record
that has lost a key or has an unknown one, which is how damage shows in a log that has no checksums.
"""

import base64
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from judgeloop_store.image_files import image_path
from judgeloop_store.images import ContextImage
from judgeloop_store.records import Group, Outcome, Sample, Verdict
from judgeloop_store.run.jsonl import Record
from judgeloop_store.tokens import Turn

_INT32, _FLOAT32 = "<i4", "<f4"


def encode_group(group: Group) -> Record:
    """Encode a group's row. Its samples are records of their own."""
    return {
        "id": group.id,
        "slot": group.slot,
        "epoch": group.epoch,
        "row": group.row,
        "origin": group.origin,
        "task": group.task,
        "prompt": group.prompt,
        "prompt_ids": _encode_array(group.prompt_ids, _INT32),
        "reference": group.reference,
        "extra": group.extra,
        "messages": group.messages,
        **_encode_images(group.images),
        **({"original": group.original} if group.original else {}),
    }


def decode_group(record: Mapping[str, Any], image_folder: Path) -> Group:
    fields = dict(record)
    group = Group(
        id=fields.pop("id"),
        slot=fields.pop("slot"),
        epoch=fields.pop("epoch"),
        row=fields.pop("row"),
        origin=fields.pop("origin"),
        task=fields.pop("task"),
        prompt=fields.pop("prompt"),
        prompt_ids=_decode_array(fields.pop("prompt_ids"), _INT32),
        reference=fields.pop("reference"),
        extra=fields.pop("extra"),
        messages=fields.pop("messages", None),
        original=fields.pop("original", {}),
        images=_decode_images(fields.pop("images", ()), image_folder),
    )
    _refuse_unknown(fields)
    return group


def encode_sample(sample: Sample) -> Record:
    """Encode what was sampled. Its verdict arrives later, and is a record of its own."""
    record = {
        "index": sample.index,
        "version": sample.version,
        "tokens": _encode_array(sample.tokens, _INT32),
        "logprobs": _encode_array(sample.logprobs, _FLOAT32),
        "truncated": sample.truncated,
        "text": sample.text,
    }
    if sample.outcome or sample.turns:
        record["turns"] = [_encode_turn(turn) for turn in sample.turns]
    if sample.outcome:
        record["outcome"] = encode_outcome(sample.outcome)
    return record | _encode_images(sample.images)


def decode_sample(record: Mapping[str, Any], image_folder: Path) -> Sample:
    fields = dict(record)
    sample = Sample(
        index=fields.pop("index"),
        version=fields.pop("version"),
        tokens=_decode_array(fields.pop("tokens"), _INT32),
        logprobs=_decode_array(fields.pop("logprobs"), _FLOAT32),
        truncated=fields.pop("truncated"),
        text=fields.pop("text"),
        images=_decode_images(fields.pop("images", ()), image_folder),
    )
    if "outcome" in fields or ("turns" in fields and not len(sample.logprobs)):  # a row's own answer has none
        sample.turns = [_decode_turn(turn) for turn in fields.pop("turns")]
    if "outcome" in fields:
        sample.outcome = decode_outcome(fields.pop("outcome"))
    _refuse_unknown(fields)
    return sample


def encode_outcome(outcome: Outcome) -> Record:
    return {
        "ending": outcome.ending,
        "reward": outcome.reward,
        "components": outcome.components,
        "messages": outcome.messages,
        "reason": outcome.reason,
        "images_judged": outcome.images_judged,
    }


def decode_outcome(record: Mapping[str, Any]) -> Outcome:
    return Outcome(
        ending=record["ending"],
        reward=record["reward"],
        components=record["components"],
        messages=record["messages"],
        reason=record["reason"],
        images_judged=record["images_judged"],
    )


def encode_verdict(verdict: Verdict) -> Record:
    """Encode a verdict as the rollout log, the scores of `eval` and the result of `audit` all hold it."""
    return {
        "status": verdict.status,
        "score": verdict.score,
        "components": verdict.components,
        "rationale": verdict.rationale,
        "reason": verdict.reason,
        "usage": verdict.usage,
    }


def decode_verdict(record: Mapping[str, Any]) -> Verdict:
    return Verdict(
        status=record["status"],
        score=record["score"],
        components=record["components"],
        rationale=record["rationale"],
        reason=record["reason"],
        usage=record["usage"],
    )


def _encode_turn(turn: Turn) -> Record:
    return {"keep": turn.keep, "given": _encode_array(turn.given, _INT32), "sampled": turn.sampled}


def _decode_turn(record: Mapping[str, Any]) -> Turn:
    return Turn(keep=record["keep"], given=_decode_array(record["given"], _INT32), sampled=record["sampled"])


def _encode_images(images: Sequence[ContextImage]) -> Record:
    """Name the images, whose files are stored beside the log. Without any, the key is left out."""
    named = [{"name": image.name, "ids": _encode_array(image.ids, _INT32)} for image in images]
    return {"images": named} if named else {}


def _decode_images(named: Sequence[Mapping[str, Any]], folder: Path) -> Sequence[ContextImage]:
    images = [
        ContextImage(
            name=each["name"], ids=_decode_array(each["ids"], _INT32), file=image_path(folder, each["name"])
        )
        for each in named
    ]
    return images or ()


def _encode_array(values: NDArray[Any], dtype: str) -> str:
    """Use base64, which is exact, and far smaller and quicker than JSON numbers."""
    return base64.b64encode(np.asarray(values, dtype).tobytes()).decode()


def _decode_array(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)


def _refuse_unknown(fields: Mapping[str, Any]) -> None:
    if fields:
        raise ValueError(f"unknown keys: {sorted(fields)}")
