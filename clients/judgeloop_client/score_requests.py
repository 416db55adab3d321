"""The one place where a row and its responses become a request to the judge."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from judgeloop_common.v1 import judge_pb2 as pb


def score_request(
    task: str,
    *,
    prompt: str,
    responses: Iterable[pb.Response],
    reference: str | None = None,
    extra: Mapping[str, Any] | None = None,
    images: Iterable[bytes] = (),
    fresh: bool = False,
    dropout_seed: int | None = None,
    original: Mapping[str, Any] | None = None,
) -> pb.ScoreRequest:
    """Ask `task` to grade responses to one row, whose other fields are `extra`. `fresh` skips the cache.

    Only a request with a `dropout_seed`, which is one for training, has criteria dropped from its rubric.
    """
    return pb.ScoreRequest(
        task=task,
        prompt=prompt,
        responses=responses,
        reference=reference,
        extra_json=json.dumps(extra or {}),
        original_json=json.dumps(original) if original else "",
        images=images,
        fresh=fresh,
        dropout_seed=dropout_seed or 0,
        no_dropout=dropout_seed is None,
    )
