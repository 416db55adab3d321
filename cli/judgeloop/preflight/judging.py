"""Whether the judge can score these rows: each against its grader, and then a real call for each task."""

import json
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from judgeloop.preflight.report import Report
from judgeloop_client.judge_rpc import JudgeRpc
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_common.recipe import JudgeRecipe, Recipe
from judgeloop_common.recipe.backends import BackendConfig, OpenAIBackend
from judgeloop_common.recipe.judge import JudgeConfig
from judgeloop_common.recipe.tasks import Criterion, RubricTask, TaskConfig, leaves
from judgeloop_common.routing import resolve_task
from judgeloop_common.rpc import STARTING
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_judge.preflight import row_problem, served_tasks, trial_call

if TYPE_CHECKING:
    from judgeloop_trainer.data import Dataset, Row

_ANSWER = """\
<Result>
- Target Module: the attention layer
    - Research Question: Does removing it lower accuracy?
- Target Module: the auxiliary loss
    - Research Question: Does the gain remain without it?
</Result>
<Proposed_Plan>
Objective: test the attention layer.
Baseline Setup: the whole model.
Variants: the model without it.
Fixed Protocols & Metrics: the same data, and accuracy.
</Proposed_Plan>"""
"""Well formed for the built-in tasks, since an answer that breaks their rules is scored without a call."""


@dataclass
class TaskUse:
    """How the run will use one task, and how its trial went."""

    config: TaskConfig | None
    """None for a task of a running judge that the recipe does not describe."""
    rows: dict[str, list[int]] = field(default_factory=lambda: {"train": [], "val": []})
    usage: pb.Usage | None = None
    seconds: float = 0


async def try_tasks(
    recipe: Recipe, train: "Dataset", val: "Dataset | None", report: Report
) -> dict[str, TaskUse]:
    datasets = {"train": train, "val": val} if val else {"train": train}
    async with _running_judge(recipe, report) as (judge, remote_tasks):
        if judge and not remote_tasks:
            return {}
        configs = {name: recipe.judge.tasks.get(name) for name in remote_tasks} or served_tasks(recipe.judge)
        uses = _sort_rows(datasets, configs)
        for name, use in uses.items():
            if not judge and (model := _local_model(recipe.judge, use.config)):
                report.add("Judge", f"{name}: the call is deferred, because {model} is yet to be started")
                continue
            split = "train" if use.rows["train"] else "val"
            by_length = sorted(use.rows[split], key=lambda index: datasets[split].prompt_lengths[index])
            row = datasets[split][by_length[len(by_length) // 2]]
            request, started = _request(name, use.config, row), time.monotonic()
            verdict = (
                (await judge.score(request))[0] if judge else await trial_call(_hasty(recipe.judge), request)
            )
            use.usage, use.seconds = verdict.usage, time.monotonic() - started
            report.add(
                "Judge", f"{name}: {_outcome(verdict, use.seconds, f'a made-up answer to {row.origin}')}"
            )
    return uses


async def try_backends(recipe: JudgeRecipe, report: Report) -> None:
    """Without rows, a question of our own proves each model's address, name and key."""
    async with _running_judge(recipe, report) as (judge, _):
        for backend in () if judge else recipe.judge.backends:
            if not isinstance(backend, OpenAIBackend):
                report.add("Judge", f"the call is deferred, because {backend.model} is yet to be started")
                continue
            task = RubricTask(
                grader="rubric", criteria=[Criterion(text="The answer is correct.")], backend=backend
            )
            config = _hasty(recipe.judge).model_copy(update={"tasks": {"trial": task}})
            request = pb.ScoreRequest(prompt="What is 2 + 2?", responses=[pb.Response(text="4")])
            started = time.monotonic()
            verdict = await trial_call(config, request)
            report.add("Judge", _outcome(verdict, time.monotonic() - started, "a made-up question"))


@asynccontextmanager
async def _running_judge(
    recipe: JudgeRecipe, report: Report
) -> AsyncIterator[tuple[JudgeRpc | None, list[str]]]:
    """The judge that the user runs, if there is one, and its tasks, unless it is still starting."""
    if not (address := recipe.judge_address):
        yield None, []
        return
    judge, tasks = JudgeRpc(address), []
    try:
        try:
            tasks = sorted(await judge.list_tasks())
            report.add("Judge", f"{address} serves {', '.join(tasks)}")
        except UnavailableError as error:
            if not str(error).endswith(STARTING):
                raise
            report.add("Judge", f"the call is deferred, because {address} is still starting")
        yield judge, tasks
    finally:
        await judge.close()


def _sort_rows(
    datasets: Mapping[str, "Dataset"], configs: Mapping[str, TaskConfig | None]
) -> dict[str, TaskUse]:
    """Every row under its task. Rows that their grader cannot use are all counted, and the first is named."""
    uses: dict[str, TaskUse] = {}
    first_problem, problems = "", 0
    for split, dataset in datasets.items():
        for row in dataset:
            try:
                name = resolve_task(row.task, configs)
            except InputError as error:
                raise InputError(f"{row.origin}: {error} Set `task` in the row or on its source.") from None
            config = configs[name]
            if name not in uses:
                uses[name] = TaskUse(config)
            uses[name].rows[split].append(row.index)
            if config and (problem := row_problem(config, row.reference, row.extra)):
                first_problem = first_problem or f"{row.origin} cannot be graded as `{name}`: {problem}"
                problems += 1
    if problems:
        raise InputError(
            first_problem + (f" In all, {problems:,} rows cannot be graded." if problems > 1 else "")
        )
    return uses


def _local_model(judge: JudgeConfig, task: TaskConfig | None) -> str | None:
    asked: Iterable[BackendConfig | None] = (
        backend for grader, backend in (leaves(task, judge.backend) if task else ()) if grader.asks_model
    )
    return next(
        (backend.model for backend in asked if backend and not isinstance(backend, OpenAIBackend)), None
    )


def _hasty(judge: JudgeConfig) -> JudgeConfig:
    """A run waits an outage out. A check says so."""
    return judge.model_copy(
        update={"max_retries": min(judge.max_retries, 2), "deadline_seconds": judge.timeout_seconds}
    )


def _request(name: str, task: TaskConfig | None, row: "Row") -> pb.ScoreRequest:
    read = {getattr(grader, "read", "") for grader, _ in leaves(task)} if task else set()
    tagged = [f"{tag}4</{tag[1:]}" for tag in sorted(read) if tag.startswith("<") and tag not in _ANSWER]
    texts = ["\n".join([_ANSWER, *tagged])]
    if task and any(grader.needs_group for grader, _ in leaves(task)):
        texts.append(f"{texts[0]}\nThat is all.")
    return pb.ScoreRequest(
        task=name,
        prompt=row.prompt,
        reference=row.reference,
        extra_json=json.dumps(row.extra),
        responses=[pb.Response(id="check", text=text) for text in texts],
        fresh=True,
    )


def _outcome(verdict: pb.Verdict, seconds: float, what: str) -> str:
    if verdict.outcome == pb.OUTCOME_FAILED:
        kind = UnavailableError if verdict.failure == pb.FAILURE_UNAVAILABLE else InputError
        raise kind(f"The judge failed on {what}: {verdict.reason}")
    if verdict.outcome == pb.OUTCOME_REJECTED:
        return f"rejected {what} ({verdict.reason})"
    calls = f"in {seconds:.1f} s" if verdict.usage.calls else "without asking a model"
    return f"scored {what} {calls}"
