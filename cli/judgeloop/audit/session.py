"""An audit from end to end: plan, ask, and decide."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path

from judgeloop.audit.asking import Inquiry
from judgeloop.audit.findings import Limits
from judgeloop.audit.result import Result
from judgeloop.audit.subjects import Bench, Subject
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import JudgeRecipe, load_recipe
from judgeloop_common.routing import SECOND_JUDGE, resolve_task
from judgeloop_trainer.coordinator.scoring import Scorer


def find_rivals(subjects: Sequence[Subject], against: str | None) -> list[Subject | None]:
    """For each subject, the judge to set beside it. `against` is a task, a recipe or "none"."""
    bench = subjects[0].bench
    if against == "none":
        return [None for _ in subjects]
    if against is None:
        seconds = [(subject.task + SECOND_JUDGE, subject.groups) for subject in subjects]
        return [Subject(bench, task, groups) if task in bench.tasks else None for task, groups in seconds]
    if against in bench.tasks:
        return [Subject(bench, against, subject.groups) for subject in subjects]
    if not Path(against).is_file():
        raise InputError(
            f"--against takes a recipe, `none`, or a task ({', '.join(bench.tasks)}): {against}."
        )
    other = Bench(load_recipe(JudgeRecipe, Path(against)), name=Path(against).stem)
    try:
        names = [resolve_task(s.task if s.task in other.tasks else None, other.tasks) for s in subjects]
    except InputError:
        wanted = ", ".join(subject.task for subject in subjects)
        raise InputError(f"{against} needs a single task, or the same as the rows have: {wanted}.") from None
    return [Subject(other, name, subject.groups) for name, subject in zip(names, subjects, strict=True)]


def ask_all(inquiries: Sequence[Inquiry]) -> None:
    """One after another, so that none slows the next one's verdicts."""

    async def ask(some: Sequence[Inquiry], scorer: Scorer) -> None:
        for inquiry in some:
            await inquiry.ask(scorer.score)

    for bench in dict.fromkeys(inquiry.subject.bench for inquiry in inquiries):
        own = [inquiry for inquiry in inquiries if inquiry.subject.bench is bench]
        asyncio.run(bench.serve([inquiry.subject.task for inquiry in own], partial(ask, own)))


def with_status(results: Sequence[Result], limits: Limits, status: str) -> list[str]:
    """The checks that came out so. A rival's are left out, since no policy will be trained against it."""
    return [
        f"{finding.check} of `{result.subject.name}`" if len(results) > 1 else finding.check
        for result in results
        for finding in result.findings
        if finding.status(limits) == status
    ]


def unmeasured(results: Sequence[Result], limits: Limits, asked_for: Collection[str]) -> list[str]:
    """A limit that the user has set must not pass for want of a figure."""
    measured = {finding.check for result in results for finding in result.findings if finding.estimate}
    return [name for name in asked_for if limits[name] is not None and name not in measured]
