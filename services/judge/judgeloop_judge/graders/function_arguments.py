"""The keywords with which a user's reward function is called, under each convention."""

import base64
import json
from collections.abc import Sequence
from typing import Any

from judgeloop_common.user_code.rewards import RewardSignature
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.grading import JudgeRow

_NOT_COLUMNS = ("prompt", "extra_info", "reference_is_json")


def arguments_for(
    signature: RewardSignature, row: JudgeRow, responses: Sequence[pb.Response]
) -> dict[str, Any]:
    """Return the keywords of one call. There is one response unless the function takes batches."""
    match signature.convention:
        case "judgeloop":
            return _own(row, responses[0])
        case "trl":
            return _trl(row, responses)
        case "verl":
            return _verl(row, responses[0])
        case "verl_batch":
            calls = [_verl(row, response) for response in responses]
            return {f"{name}s": [call[name] for call in calls] for name in calls[0]}


def _own(row: JudgeRow, response: pb.Response) -> dict[str, Any]:
    return {
        "prompt": row.prompt,
        "response": response.text,
        "reference": row.reference,
        "extra": row.extra,
        "tokens": response.tokens if response.HasField("tokens") else None,
        "truncated": response.truncated,
        "images": [base64.b64encode(image).decode() for image in row.images],
        "response_images": [base64.b64encode(image).decode() for image in response.images],
    }


def _trl(row: JudgeRow, responses: Sequence[pb.Response]) -> dict[str, Any]:
    """As in TRL, prompts and completions are messages if the row's prompt is, and else text."""
    columns = _columns(row)
    if row.reference is not None:
        columns |= {"reference": _reference(row), "reward_model": {"ground_truth": _reference(row)}}
    if "extra_info" in row.original:
        columns["extra_info"] = _extra_info(row)
    prompt: Any = row.prompt
    completions: list[Any] = [response.text for response in responses]
    if "prompt" in row.original:
        prompt = row.original["prompt"] or [{"role": "user", "content": row.prompt}]
        completions = [[{"role": "assistant", "content": text}] for text in completions]
    return {name: [cell] * len(responses) for name, cell in columns.items()} | {
        "prompts": [prompt] * len(responses),
        "completions": completions,
        "completion_ids": [_token_ids(response) for response in responses],
        "trainer_state": {"global_step": min(response.policy_version for response in responses)},
    }


def _verl(row: JudgeRow, response: pb.Response) -> dict[str, Any]:
    return {
        "data_source": _columns(row).get("data_source"),
        "solution_str": response.text,
        "ground_truth": _reference(row),
        "extra_info": {"num_turns": None, "rollout_reward_scores": {}} | _extra_info(row),
    }


def _columns(row: JudgeRow) -> dict[str, Any]:
    return {**row.extra, **{name: cell for name, cell in row.original.items() if name not in _NOT_COLUMNS}}


def _extra_info(row: JudgeRow) -> dict[str, Any]:
    return {**row.extra, **row.original.get("extra_info", {})}


def _reference(row: JudgeRow) -> Any:
    is_json = row.reference is not None and row.original.get("reference_is_json")
    return json.loads(str(row.reference)) if is_json else row.reference


def _token_ids(response: pb.Response) -> list[int] | None:
    """Unknown ids are None, on which a function fails. It would take an empty list for an empty answer."""
    return list(response.token_ids) if response.token_ids or not response.text else None
