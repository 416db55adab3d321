"""Grades with a user's own Python functions, which may have been written for TRL or verl."""

import json
import math
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tasks import PythonTask
from judgeloop_common.user_code.imports import code_hash
from judgeloop_common.user_code.rewards import RewardSignature
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.graders.base import GraderContext
from judgeloop_judge.graders.comparing import once_for_group
from judgeloop_judge.graders.function_arguments import arguments_for
from judgeloop_judge.grading import Failed, Grade, GraderInput, JudgeRow, Rejected, gather_to_the_end
from judgeloop_judge.workers import WorkerError, WorkerOutage, WorkerPool

_LOGGERS = ("log_metric", "log_extra")
"""The worker adds these to the arguments of a function for TRL."""


class PythonGrader:
    """Calls the user's function, or each of a list, in worker processes, and makes a grade of the result."""

    def __init__(self, config: PythonTask, context: GraderContext) -> None:
        self._config = config
        self._workers = WorkerPool(config.file, config.function, config.workers, config.timeout_seconds)
        self.fingerprint = code_hash(config.file, "grader's file")
        context.keep_running(self._running())

    @property
    def takes_batches(self) -> bool:
        """Whether a function takes a request's responses in one call. It is known once they have loaded."""
        return any(signature.takes_batches for signature in self._workers.signatures)

    def score_range(self, row: JudgeRow) -> tuple[float, float]:
        return -math.inf, math.inf

    async def grade(self, inputs: GraderInput) -> Grade:
        signatures = self._workers.signatures
        grades = await gather_to_the_end(self._grade_by(number, inputs) for number in range(len(signatures)))
        if not any(grades):
            if self._config.mask_rejected or self._config.rejected_score is not None:
                raise Rejected("no_reward")
            raise self._failure("returned None. To leave such samples out as TRL does, set mask_rejected")
        if len(grades) == 1 and grades[0] and not self._config.weights:
            return grades[0]
        return _summed(_distinct_names(signatures), self._config.weights or [1] * len(grades), grades)

    @asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        config = self._config
        async with self._workers.running(check=True):
            signatures = self._workers.signatures
            try:
                for signature in signatures:
                    signature.require_callable(config.options)
                if config.weights and len(config.weights) != len(signatures):
                    raise InputError(f"{len(signatures)} functions need as many `weights`.")
            except InputError as error:
                raise InputError(f"Cannot use `{config.function}` from {config.file}: {error}") from None
            yield

    async def _grade_by(self, number: int, inputs: GraderInput) -> Grade | None:
        """Return one function's grade, or None if it is written for TRL and does not apply to the sample."""
        signature = self._workers.signatures[number]
        if not signature.takes_batches:
            return self._as_grade((await self._call(number, inputs.row, [inputs.response]))["result"], number)
        reply = await once_for_group((self, number), inputs, partial(self._call_with_group, number))
        result = reply["result"][inputs.index]
        if signature.convention == "trl" and (result is None or result != result):  # TRL takes NaN for None
            return None
        grade = self._as_grade(result, number)
        columns = {name: cells[inputs.index] for name, cells in reply["columns"].items()}
        components = _numbers(reply["metrics"]) | dict(grade.components)
        return Grade(grade.score, components, grade.rationale or _without_nan(columns) or None)

    async def _call_with_group(self, number: int, inputs: GraderInput) -> dict[str, Any]:
        count = len(inputs.group.responses)
        reply = await self._call(number, inputs.row, inputs.group.responses)
        if not isinstance(result := reply["result"], list) or len(result) != count:
            raise self._failure(f"must return a list of {count} rewards, not {result!r}", number)
        return reply | {
            "columns": {name: each for name, each in reply["columns"].items() if len(each) == count}
        }

    async def _call(self, number: int, row: JudgeRow, responses: Sequence[pb.Response]) -> dict[str, Any]:
        signature = self._workers.signatures[number]
        arguments = arguments_for(signature, row, responses) | self._config.options
        if lacking := [name for name in signature.required if name not in (*arguments, *_LOGGERS)]:
            given = ", ".join(arguments)
            raise self._failure(f"needs `{lacking[0]}`, which the row lacks. It gets {given}", number)
        timeout = self._config.timeout_seconds * len(responses)
        try:
            return await self._workers.call_function(number, arguments, timeout)
        except TimeoutError:
            raise self._failure(f"took more than {timeout:g} s", number) from None
        except WorkerOutage as error:
            reason = f"cannot reach what it needs: {error}"
            raise self._failure(reason, number, pb.FAILURE_UNAVAILABLE) from None
        except WorkerError as error:
            raise self._failure(f"failed: {error}{_hint(signature, arguments)}", number) from None

    def _as_grade(self, result: Any, number: int) -> Grade:
        fields = result if isinstance(result, dict) else {"score": result}
        numbers = _numbers(fields)
        if "score" not in numbers:
            raise self._failure(f"returned {result!r}, not a finite number or a dict with a `score`", number)
        return Grade(numbers.pop("score"), numbers, _without_nan(fields.get("rationale")))

    def _failure(
        self, what: str, number: int | None = None, kind: "pb.Failure.ValueType" = pb.FAILURE_NO_VERDICT
    ) -> Failed:
        config = self._config
        name = config.function if number is None else self._workers.signatures[number].name
        return Failed(kind, f"`{name}` in {config.file.name} {what[:300]}.")


def _summed(names: Sequence[str], weights: Sequence[float], grades: Sequence[Grade | None]) -> Grade:
    """Add up the grades of several functions, as TRL does. Each one's score is a component."""
    score, components, rationale = 0.0, dict[str, float](), dict[str, Any]()
    for name, weight, grade in zip(names, weights, grades, strict=True):
        if grade:
            score += weight * grade.score
            components[name] = grade.score
            components |= {f"{name}.{part}": value for part, value in grade.components.items()}
            rationale |= {name: grade.rationale} if grade.rationale is not None else {}
    return Grade(score, components, rationale or None)


def _distinct_names(signatures: Sequence[RewardSignature]) -> list[str]:
    names = [signature.name.strip("<>") for signature in signatures]
    return [name if names.count(name) == 1 else f"{name}_{number}" for number, name in enumerate(names, 1)]


def _hint(signature: RewardSignature, arguments: dict[str, Any]) -> str:
    """Say what a function for TRL that has raised may not have expected."""
    if signature.convention != "trl":
        return ""
    if "completion_ids" in signature.parameters and None in arguments["completion_ids"]:
        return " (its `completion_ids` were None, since this answer came without its tokens)"
    is_text = isinstance(arguments["prompts"][0], str)
    return f" (its `completions` were {'text' if is_text else 'messages'}, as the row's prompt is)"


def _numbers(fields: dict[str, Any]) -> dict[str, float]:
    return {
        name: float(value)
        for name, value in fields.items()
        if isinstance(value, int | float) and abs(value) < 1e300
    }


def _without_nan(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_constant=str)
