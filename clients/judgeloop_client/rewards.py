"""Reward functions that let verl and TRL train against a judge service."""

import asyncio
import itertools
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from judgeloop_client.judge import WAIT_SECONDS, AsyncJudgeClient, Verdict, run_blocking
from judgeloop_common.errors import JudgeloopError, UnavailableError
from judgeloop_common.response import ResponseDecoder, message_text

log = logging.getLogger(__name__)

_REFERENCE_COLUMNS = ("reference", "ground_truth", "solution", "answer")


class _Completion(NamedTuple):
    """One of TRL's completions: its whole text, and its token ids where TRL gives them."""

    text: str
    ids: Sequence[int] | None


async def verl_reward_async(
    data_source: str,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    *,
    url: str | None = None,
    task: str | None = None,
    token: str | None = None,
    wait_seconds: float = WAIT_SECONDS,
    **_: Any,
) -> dict[str, float]:
    """verl's `compute_score`. It has no value for "unscored", so a failed judgement raises.

    The task is `data_source` unless `task` is given. verl passes no prompt, so the judge is shown
    `extra_info["prompt"]` or `extra_info["question"]`.
    """
    extra = dict(extra_info or {})
    prompt = next((extra[key] for key in ("prompt", "question") if extra.get(key) is not None), None)
    if prompt is None:
        prompt = ""
        _warn_once_of_no_prompt(str(data_source))
    verdict = await AsyncJudgeClient(url, token=token, wait_seconds=wait_seconds).score(
        solution_str, prompt=prompt, task=task or data_source, reference=ground_truth, extra=extra
    )
    if verdict.score is None:
        error = JudgeloopError if verdict.failure == "permanent" else UnavailableError
        raise error(f"The judge gave no score: {verdict.reason}")
    # verl needs the same keys from every sample, which the verdict's components are not.
    return {"score": verdict.score, "rejected": float(verdict.status == "rejected")}


@cache
def _warn_once_of_no_prompt(data_source: str) -> None:
    log.warning(
        "Rows of `%s` have no extra_info['prompt'] or extra_info['question'], so the judge sees their "
        "responses without the prompt. Add one to the rows, which may be empty if the task needs none.",
        data_source,
    )


def verl_reward(
    data_source: str,
    solution_str: str,
    ground_truth: Any = None,
    extra_info: Mapping[str, Any] | None = None,
    **options: Any,
) -> dict[str, float]:
    """Call `verl_reward_async`, with the same options, for reward managers that do not await."""
    return run_blocking(verl_reward_async(data_source, solution_str, ground_truth, extra_info, **options))


def trl_reward(
    url: str | None = None,
    *,
    task: str | None = None,
    token: str | None = None,
    wait_seconds: float = WAIT_SECONDS,
    tokenizer: Any = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Callable[..., list[float | None]]:
    """Make a function for TRL's `reward_funcs`, which gives None for a failed judgement.

    The dataset's columns reach the judge as the row's fields. The task is `task`, or else the column `task`
    or `data_source`. The column `images` or `image` holds the prompt's images.

    TRL decodes without special tokens, unless it has a parser for the model. With the policy's `tokenizer`, a
    completion is read from its token ids instead, as in judgeloop's own trainer. Give it the same
    `chat_template_kwargs` as TRL's config, since they may decide whether the prompt opens the thinking.
    """
    client = AsyncJudgeClient(url, token=token, wait_seconds=wait_seconds)
    return _TrlReward(client, task, None if tokenizer is None else _decoder(tokenizer, chat_template_kwargs))


class _TrlReward:
    """What `trl_reward` returns. It is no closure, since TRL's asynchronous trainer pickles it."""

    def __init__(self, client: AsyncJudgeClient, task: str | None, decoder: ResponseDecoder | None) -> None:
        self.__name__ = "judgeloop"  # TRL names its metrics after this
        self._client = client
        self._task = task
        self._decoder = decoder

    def __call__(
        self, prompts: Sequence[Any], completions: Sequence[Any], **others: Any
    ) -> list[float | None]:
        columns = {
            name: column
            for name, column in others.items()
            if isinstance(column, list) and len(column) == len(prompts) and name != "completion_ids"
        }
        all_ids = others.get("completion_ids") or [None] * len(completions)
        responses = [
            _Completion(_text(completion, ids, self._decoder), ids)
            for completion, ids in zip(completions, all_ids, strict=True)
        ]
        verdicts = run_blocking(self._score_all(prompts, responses, columns))
        if failed := [verdict for verdict in verdicts if verdict.score is None]:
            log.warning("%d of %d judgements failed: %s", len(failed), len(verdicts), failed[0].reason)
        return [verdict.score for verdict in verdicts]

    async def _score_all(
        self, prompts: Sequence[Any], responses: list[_Completion], columns: dict[str, Any]
    ) -> list[Verdict]:
        def source(index: int) -> tuple[Any, dict[str, Any]]:
            return prompts[index], {name: column[index] for name, column in columns.items()}

        # TRL puts a prompt's samples side by side. Sent together, a listwise grader can compare them.
        calls = [
            self._score_group(prompt, row, [responses[index] for index in indices])
            for (prompt, row), indices in itertools.groupby(range(len(responses)), source)
        ]
        return [verdict for verdicts in await asyncio.gather(*calls) for verdict in verdicts]

    async def _score_group(
        self, prompt: Any, row: dict[str, Any], responses: list[_Completion]
    ) -> list[Verdict]:
        reference = next((row[key] for key in _REFERENCE_COLUMNS if _is_filled(row.get(key))), None)
        name = self._task or row.get("task") or row.get("data_source")
        prompt, images = _without_images(prompt, row)
        return await self._client.score_group(
            [response.text for response in responses],
            prompt=prompt,
            images=images,
            task=name,
            reference=reference,
            extra=row,
            tokens=[len(response.ids) for response in responses if response.ids is not None] or None,
        )


def _decoder(tokenizer: Any, chat_template_kwargs: Mapping[str, Any] | None) -> ResponseDecoder:
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)  # a vision model's processor holds one
    render = partial(tokenizer.apply_chat_template, tokenize=False, **chat_template_kwargs or {})
    return ResponseDecoder(
        tokenizer,
        [tokenizer.eos_token_id],
        lambda messages, prompting: render(messages, add_generation_prompt=prompting),
    )


def _without_images(prompt: Any, row: dict[str, Any]) -> tuple[Any, list[Any]]:
    """Takes the images out of the row, and out of the messages, into which TRL may have copied them."""
    # Text in such a column is no image to TRL either. It may name a container's image.
    cells = [row.pop(name, None) for name in ("images", "image") if not isinstance(row.get(name), str)]
    cell: Any = next(filter(None, cells), [])
    placed = []

    def bare(part: Mapping[str, Any]) -> Mapping[str, Any]:
        if part.get("type") != "image":
            return part
        if part.get("image") is not None:
            placed.append(part["image"])
        return {"type": "image"}

    if not isinstance(prompt, str):
        prompt = [
            {**turn, "content": list(map(bare, turn["content"]))}
            if isinstance(turn.get("content"), list)
            else turn
            for turn in prompt
        ]
    return prompt, placed or (cell if isinstance(cell, list) else [cell])


def _is_filled(cell: Any) -> bool:
    """Return whether a cell has a value.

    Joined datasets have None, NaN or "" in the columns that a row lacked.
    """
    return not (cell is None or not str(cell).strip() or (isinstance(cell, float) and math.isnan(cell)))


def _text(completion: Any, ids: Sequence[int] | None, decoder: ResponseDecoder | None) -> str:
    """Return all that the policy wrote, with the thinking and the tool calls that TRL may have taken out."""
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    is_unparsed = len(messages) == 1 and messages[0].keys() <= {"role", "content"}
    if decoder and ids is not None and is_unparsed:
        return decoder.decode([], ids) if isinstance(completion, str) else decoder.decode_without_prompt(ids)
    return "\n\n".join(message_text(message) for message in messages if message["role"] == "assistant")
