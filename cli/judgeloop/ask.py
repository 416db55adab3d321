"""`judgeloop ask` shows what the judge's model is sent about one answer, its reply, and the arithmetic."""

import asyncio
import json
import re
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from judgeloop.arguments import EnvFiles, RecipeFile
from judgeloop_common.errors import InputError, JudgeloopError, require_extra
from judgeloop_common.recipe import JudgeRecipe, load_recipe
from judgeloop_common.routing import resolve_task

if TYPE_CHECKING:
    from judgeloop.audit.tasks import AuditedJudge
    from judgeloop_common.v1 import judge_pb2 as pb

ResponseAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RESPONSE] [KEY=VALUE]...",
        help="The answer to judge, or - to read it from standard input; and changes to the recipe.",
    ),
]
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def ask(
    recipe_file: RecipeFile,
    arguments: ResponseAndOverrides = None,
    row: Annotated[
        int | None, typer.Option(min=1, help="The row of data.train to answer. By default 1.")
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="A prompt of your own, in place of a row.")] = None,
    reference: Annotated[str | None, typer.Option(help="The reference answer to that prompt.")] = None,
    versus: Annotated[
        list[str] | None, typer.Option(help="Another answer, for a grader that compares.")
    ] = None,
    sample: Annotated[
        str | None, typer.Option(metavar="STEP/GROUP/SAMPLE", help="A logged sample, as the page numbers it.")
    ] = None,
    run: Annotated[Path | None, typer.Option(help="The run of --sample. By default the recipe's.")] = None,
    task: Annotated[str | None, typer.Option(help="The judge's task. By default the row's.")] = None,
    env_file: EnvFiles = None,
) -> None:
    """Show what the judge is sent about an answer, what it replies, and how that becomes the score."""
    overrides = list(arguments or [])
    if sample and (
        (row, prompt, reference, versus) != (None,) * 4 or any("=" not in each for each in overrides)
    ):
        raise InputError("A logged --sample has its own row and answer, so give it no other.")
    if not sample and (run or not overrides):
        raise InputError("Give the answer to judge, or a logged one: --sample STEP/GROUP/SAMPLE.")
    if row and prompt is not None:
        raise InputError("Give either --row or --prompt.")
    texts = [] if sample else [overrides.pop(0), *(versus or [])]
    recipe = load_recipe(JudgeRecipe, recipe_file, overrides)
    for module in ("numpy", "pyarrow", "PIL"):
        require_extra("data", module, "`ask`")
    from judgeloop.audit.tasks import AuditedJudge

    judge = AuditedJudge(recipe)
    if sample:
        request, recorded = _logged_request(judge, run or recipe.run_dir or Path(), sample, task)
    else:
        try:
            texts = [sys.stdin.read() if text == "-" else text for text in texts]
            request, recorded = _typed_request(judge, texts, row or 1, prompt, reference, task), None
        except UnicodeError:
            raise InputError("The answer, the prompt or the reference is not UTF-8 text.") from None
    request.explain = True
    verdicts = asyncio.run(_score(judge, request))
    typer.echo("\n".join(_describe(request.task, verdicts, recorded)))
    if not verdicts[0].HasField("score"):
        raise JudgeloopError(f"There is no score. {verdicts[0].reason}")


def _typed_request(
    judge: "AuditedJudge",
    texts: list[str],
    row: int,
    prompt: str | None,
    reference: str | None,
    task: str | None,
) -> "pb.ScoreRequest":
    from judgeloop.audit.groups import AuditGroup, Response
    from judgeloop.audit.scoring import request_for
    from judgeloop.audit.sources import recipe_rows
    from judgeloop.audit.tasks import AuditedTask

    if prompt is not None:
        group = AuditGroup(None, prompt, None, [Response("", "{}", origin="The prompt")])
    elif judge.recipe.data is None:
        raise InputError("The recipe has no `data`, so say what the answer is to: --prompt TEXT.")
    elif found := next(islice(recipe_rows(judge.recipe.data), row - 1, None), None):
        group = found
    else:
        raise InputError(f"data.train has fewer than {row:,} rows.")
    group.reference = group.reference if reference is None else reference
    asked = AuditedTask(judge, resolve_task(task or group.task, judge.tasks), [group])
    if asked.needs_group and len(texts) < 2:
        raise InputError(f"`{asked.name}` compares answers with each other, so give another: --versus TEXT.")
    if len(texts) > 1 and not asked.needs_group:
        raise InputError(f"`{asked.name}` judges each answer alone, so it has no use for --versus.")
    extra = group.responses[0].extra_json
    return request_for(asked.name, group, [Response(text, extra) for text in texts])


def _logged_request(
    judge: "AuditedJudge", folder: Path, place: str, task: str | None
) -> tuple["pb.ScoreRequest", float | None]:
    """Return the request that training made, with the sample first, and the score that it got then."""
    from judgeloop.audit.tasks import AuditedTask
    from judgeloop_store.run.reader import RunReader
    from judgeloop_store.run.rollout_log import RolloutLog
    from judgeloop_trainer.api import group_request

    if not (numbers := re.fullmatch(r"(?:(val)/)?(\d{1,9})/(\d{1,9})/(\d{1,9})", place)):
        raise InputError(f"--sample takes STEP/GROUP/SAMPLE, as in 12/45/3 or val/10/2/0, not {place!r}.")
    split, (step, group_id, index) = numbers[1] or "train", map(int, numbers.groups()[1:])
    run = RunReader(folder)
    if step not in run.logged_steps(split):
        raise InputError(f"{folder} has no {'validation at ' if numbers[1] else 'samples of '}step {step}.")
    groups = RolloutLog.read(run.log_path(split, step)).groups
    if group_id not in groups:
        raise InputError(
            f"Step {step} has no group {group_id}. It has: {', '.join(map(str, sorted(groups)))}."
        )
    group = groups[group_id]
    samples = {sample.index: sample for sample in group.in_order() if not sample.lacks_episode}
    if index not in samples:
        raise InputError(f"Group {group_id} has no sample {index}. It has: {', '.join(map(str, samples))}.")
    asked, own = AuditedTask(judge, resolve_task(task or group.task, judge.tasks), []), samples.pop(index)
    return group_request(
        asked.name, group, [own, *samples.values()] if asked.needs_group else [own]
    ), own.judge_score


async def _score(judge: "AuditedJudge", request: "pb.ScoreRequest") -> list["pb.Verdict"]:
    """Ask once. A failure is something to show here, and not to try again."""
    async with judge.connect([request.task]) as scorer:
        return await scorer.budget.score(scorer.judges, request)


def _describe(task: str, verdicts: list["pb.Verdict"], recorded: float | None) -> Iterator[str]:
    verdict = verdicts[0]
    calls = [call for each in verdicts for call in each.explanation.calls]
    for number, call in enumerate(calls, 1):
        yield typer.style(f"Call {number} of {len(calls)}{call.model and f', to {call.model}'}", bold=True)
        yield from _describe_call(call)
        yield ""
    if not verdict.HasField("score"):
        return
    yield typer.style(f"Score of `{task}`: {verdict.score:.4g}", bold=True)
    if verdict.reason:
        yield f"The answer was rejected ({verdict.reason}), and so gets the task's rejected_score."
        if verdict.rationale_json:
            yield json.loads(verdict.rationale_json)
    yield from _block("Arithmetic", verdict.explanation.arithmetic)
    if not (calls or verdict.explanation.arithmetic):
        rationale = json.loads(verdict.rationale_json or "null")
        text = rationale if isinstance(rationale, str) else json.dumps(rationale, ensure_ascii=False)
        yield from _block("Reason", "" if rationale is None else text)
    if recorded is not None:
        yield f"The run recorded {recorded:.4g}."
    if cost := sum(each.usage.cost for each in verdicts):
        yield f"This cost {cost:.2g}."


def _describe_call(call: "pb.ModelCall") -> Iterator[str]:
    if not call.system:  # an embedded model, which gives a figure for each text
        for text in call.user:
            yield from _block("Sent", text)
        yield from _block("Reply", "\n".join(call.replies))
        return
    yield from _block("System message", call.system)
    yield from _block("User message", "\n\n".join(call.user))
    yield from _block("The reply must fit", call.schema_json)
    for attempt, reply in enumerate(call.replies, 1):
        yield from _block(f"Reply to attempt {attempt}" if len(call.replies) > 1 else "Reply", reply)


def _block(title: str, text: str) -> list[str]:
    """Indent a text under its title. A control character is spelt out, so that it cannot steer a terminal."""
    shown = _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)
    return [f"{title}:", *(f"    {line}".rstrip() for line in shown.split("\n"))] if text else []


def register(app: typer.Typer) -> None:
    app.command(rich_help_panel="Prepare")(ask)
