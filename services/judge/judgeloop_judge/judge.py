"""The core that HTTP and gRPC share. A request goes in, and one verdict for each response comes out."""

import asyncio
import dataclasses
import json
import logging
import math

from prometheus_client import CollectorRegistry

from judgeloop_common import clock
from judgeloop_common.errors import InputError
from judgeloop_common.logs import trace
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.tasks import RewardModelTask, TaskConfig, leaves
from judgeloop_common.redaction import mask
from judgeloop_common.response import with_prefill
from judgeloop_common.routing import resolve_task
from judgeloop_common.service.pacing import Pacer
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge import schemas
from judgeloop_judge.backends.base import JudgePrompt
from judgeloop_judge.catalog import served_tasks
from judgeloop_judge.grading import Failed, GraderInput, JudgeRow, Rejected, ResponseGroup
from judgeloop_judge.metrics import Metrics
from judgeloop_judge.tasks import GraderFactory, ServedTask
from judgeloop_judge.untrusted import MAX_ITEMS, MAX_RESPONSE_CHARACTERS, check_images, parse_object

log = logging.getLogger(__name__)

QUEUE_FULL = "The judge's queue is full (judge.max_queue). Ask again shortly."
_NO_FLOOR = "a reward model has no lowest score to give such a sample. Set the task's `rejected_score`."
_LOG_SECONDS = 10


def status_name(verdict: pb.Verdict) -> str:
    """Return `scored`, `rejected` or `failed`."""
    return pb.VerdictStatus.Name(verdict.status).removeprefix("VERDICT_STATUS_").lower()


class Judge:
    """Serves a recipe's tasks: it gives each response to its task's grader, and makes the verdict.

    Building one loads no model. It scores inside `async with judge.running()`.
    """

    def __init__(self, config: JudgeConfig, registry: CollectorRegistry | None = None) -> None:
        self._metrics = Metrics(registry or CollectorRegistry())
        self._factory = factory = GraderFactory(config, self._metrics)
        self.tasks = {name: factory.task(name, task) for name, task in served_tasks(config).items()}
        self.running = factory.running
        self.spending = factory.cap
        self._max_queue = config.max_queue
        self._held = 0
        self._pacer = Pacer()
        self._logged: dict[object, float] = {}
        self._metrics.samples.set_function(lambda: self._held)
        for name in self.tasks:
            for status in ("scored", "rejected", "failed"):
                self._metrics.verdicts.labels(name, status)

    def task(self, name: str | None) -> ServedTask:
        """Return the task that a caller's name means. The name may be left out if there is only one."""
        return self.tasks[resolve_task(name, self.tasks)]

    async def set_task(self, name: str, config: TaskConfig) -> None:
        """Add or replace a task while running. It shares the others' models, cache and spending cap."""
        task = self._factory.task(name, config)
        await self._factory.start_new_resources()
        self.tasks[name] = task

    async def write_text(self, grader: TaskConfig, system: str, user: str) -> tuple[str | None, pb.Verdict]:
        """Have a grader's model write a text that is no judgement, under the spending cap and the cache.

        Return the text, or None, and a verdict that holds only the usage and any failure.
        """
        model = self._factory.plain_model("write_text", grader)
        await self._factory.start_new_resources()
        prompt = JudgePrompt(
            system, "", user, schemas.record({"analysis": schemas.TEXT, "text": schemas.TEXT})
        )
        no_response = GraderInput(ResponseGroup(JudgeRow("", None, {}), [pb.Response()]), 0)
        try:
            text, verdict = str((await model.write(prompt, no_response))["text"]), pb.Verdict()
        except Failed as failure:
            text, verdict = None, _failed_verdict(failure)
        except Rejected as rejection:
            text, verdict = None, _failed_verdict(Failed(pb.FAILURE_NO_VERDICT, str(rejection)))
        verdict.usage.CopyFrom(no_response.usage)
        return text, verdict

    async def score(self, request: pb.ScoreRequest) -> list[pb.Verdict]:
        """Return a verdict for each response of a gRPC request.

        Raises `InputError` for a request that is itself wrong. Any other trouble is in the verdicts.
        """
        served = self.tasks.get(request.task)
        served_hash = served.info.grader_hash if served else None
        if request.grader_hash and request.grader_hash != served_hash:
            other = Failed(
                pb.FAILURE_UNAVAILABLE, f"This judge lacks the caller's grader of `{request.task}`."
            )
            return [_failed_verdict(other) for _ in request.responses]
        extra = parse_object(request.extra_json or "{}", "extra_json")
        reference = request.reference if request.HasField("reference") else None
        dropout_seed = None if request.no_dropout else request.dropout_seed
        original = parse_object(request.original_json, "original_json") if request.original_json else {}
        row = JudgeRow(request.prompt, reference, extra, request.images, dropout_seed, original)
        # `max` also turns NaN into 0.
        needed_at = clock.now() + max(0, request.slack_seconds) if request.HasField("slack_seconds") else None
        group = ResponseGroup(
            row, request.responses, request.fresh, request.keep_order, request.explain, needed_at
        )
        return await self.score_group(request.task, group)

    async def score_group(self, task_name: str | None, group: ResponseGroup) -> list[pb.Verdict]:
        """Return a verdict for each response of the group, in order. All are graded concurrently."""
        task = self.task(task_name)
        count = len(group.responses)
        if not 0 < count <= MAX_ITEMS:
            raise InputError(f"A request needs 1 to {MAX_ITEMS} responses, not {count}.")
        check_images(group.row.images, "prompt")
        for response in group.responses:
            check_images(response.images, "response")
        floor = _rejected_score(task, group.row)
        # An empty queue takes any group, or one larger than max_queue could never be scored.
        if self._held and self._held + count > self._max_queue:
            refusal = _failed_verdict(Failed(pb.FAILURE_UNAVAILABLE, QUEUE_FULL))
            return [self._record(task, GraderInput(group, index), refusal) for index in range(count)]
        group = dataclasses.replace(
            group, responses=[_with_prefill(each, group.row) for each in group.responses]
        )
        self._held += count
        try:
            return await asyncio.gather(
                *(self._judge(task, GraderInput(group, i), floor) for i in range(count))
            )
        finally:
            self._held -= count

    async def _judge(self, task: ServedTask, inputs: GraderInput, floor: float | None) -> pb.Verdict:
        """Grade one response, and make a verdict of however that ends. A rejected one scores `floor`."""
        started = clock.now()
        await self._pacer.wait(len(inputs.row.prompt) + len(inputs.response.text))
        try:
            verdict = await _grade(task, inputs)
        except Rejected as rejection:
            verdict = pb.Verdict(status=pb.VERDICT_STATUS_REJECTED, score=floor, reason=str(rejection))
            if rejection.said:
                verdict.rationale_json = json.dumps(mask(rejection.said))
            if floor is None:
                verdict = _failed_verdict(Failed(pb.FAILURE_NO_VERDICT, f"{rejection}: {_NO_FLOOR}"))
        except Failed as failure:
            verdict = _failed_verdict(failure)
        except InputError:
            raise
        except Exception as error:  # a bug of ours must not take the other samples' verdicts with it
            log.exception("The grader of `%s` crashed", task.info.name)
            verdict = _failed_verdict(
                Failed(pb.FAILURE_NO_VERDICT, f"The grader crashed: {type(error).__name__}.")
            )
        verdict.usage.CopyFrom(inputs.usage)
        if inputs.group.explain:
            verdict.explanation.CopyFrom(inputs.explanation)
        self._metrics.latency.labels(task.info.name).observe(clock.now() - started)
        return self._record(task, inputs, verdict)

    def _record(self, task: ServedTask, inputs: GraderInput, verdict: pb.Verdict) -> pb.Verdict:
        """Count and log the verdict, and return it."""
        name, status = task.info.name, status_name(verdict)
        self._metrics.verdicts.labels(name, status).inc()
        trace(
            inputs.response.id, "judged", status=status, score=verdict.score if status != "failed" else None
        )
        kind, now = (name, status, verdict.failure), clock.now()
        # An outage fails thousands of samples alike.
        if status != "scored" and now > self._logged.get(kind, -math.inf) + _LOG_SECONDS:
            self._logged[kind] = now
            sample = f" {inputs.response.id[:100]!r}" if inputs.response.id else ""
            why = f"{verdict.reason} {verdict.rationale_json}".strip()
            log.warning("Sample%s of `%s` %s: %s", sample, name, status, why)
        return verdict


def _rejected_score(task: ServedTask, row: JudgeRow) -> float | None:
    """Return the score of a rejected response, or None if no score is sure to be a poor one."""
    lowest, _ = task.grader.score_range(row)
    if task.config.rejected_score is not None:
        return task.config.rejected_score
    if math.isfinite(lowest):
        return lowest
    # A reward model's logits may all be negative, and then 0 would pay a policy for being rejected.
    has_logits = any(isinstance(leaf, RewardModelTask) and not leaf.label for leaf, _ in leaves(task.config))
    return None if has_logits and not task.config.mask_rejected else 0


def _with_prefill(response: pb.Response, row: JudgeRow) -> pb.Response:
    """Copy the response with the start that the prompt's template wrote for it, such as `<think>`."""
    prefilled = pb.Response()
    prefilled.CopyFrom(response)
    prefilled.text = with_prefill(row.prompt, response.text)
    return prefilled


async def _grade(task: ServedTask, inputs: GraderInput) -> pb.Verdict:
    if len(inputs.response.text) > MAX_RESPONSE_CHARACTERS:
        raise Rejected("too_long")
    grade = await task.grader.grade(inputs)
    if not all(map(math.isfinite, [grade.score, *grade.components.values()])):
        raise Failed(pb.FAILURE_NO_VERDICT, "The grader's score is not a finite number.")
    if inputs.group.explain:
        inputs.explanation.arithmetic = grade.arithmetic.encode(errors="replace").decode()
    rationale = "" if grade.rationale is None else json.dumps(grade.rationale, ensure_ascii=False)
    return pb.Verdict(
        status=pb.VERDICT_STATUS_SCORED,
        score=grade.score,
        components={**grade.tag_scores, **grade.components},
        rationale_json=rationale.encode(errors="replace").decode(),
    )


def _failed_verdict(failure: Failed) -> pb.Verdict:
    reason = mask(str(failure)).encode(errors="replace").decode()
    return pb.Verdict(status=pb.VERDICT_STATUS_FAILED, failure=failure.failure, reason=reason)
