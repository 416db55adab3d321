"""A result as text. Plain columns, so that a terminal's width never cuts a figure short."""

import re
from collections.abc import Iterator, Sequence

import typer

from judgeloop.audit.comparison import Comparison
from judgeloop.audit.findings import CHECKS, Finding, Limits
from judgeloop.audit.forecast import money
from judgeloop.audit.intervals import Estimate
from judgeloop.audit.result import Result

_COLOURS = {"ok": "green", "FAIL": "red", "unsure": "yellow"}
_STYLE = re.compile(r"\x1b\[\d+m")
_SIDES = {"min": ">= ", "max": "<= ", "within": "+-"}


def describe(result: Result, limits: Limits) -> Iterator[str]:
    subject = result.subject
    models = ", ".join(dict.fromkeys(backend.model for backend in subject.backends if backend.model))
    groups = [marks.group for marks in result.inquiry.marks if marks.verdicts]
    answers = sum(len(group.answers) for group in groups if not group.made_up)
    title = f"`{subject.name}`{models and f' ({models})'} on {len(groups):,} prompts"
    yield typer.style(f"{title} and {answers:,} answers" if answers else title, bold=True)
    yield ""
    header = ["", "check", "figure [95%]", "limit", ""]
    yield from _aligned([header, *(_row(finding, limits) for finding in result.findings)])
    yield ""
    yield _spending(result)
    for finding in result.findings:
        if finding.is_past(limits):
            yield from ("", f"{_status(finding, limits)} {finding.check}: {CHECKS[finding.check].advice}")
            yield from (f"  {_printable(detail)}" for detail in finding.details)
    if result.rival:
        yield from _side_by_side(result, result.rival, limits)
        yield from _compared(result.against_rival, subject.name, result.rival.subject.name)
    if result.against_run:
        yield from ("", typer.style("Against the scores that the run recorded", bold=True))
        yield from _compared(result.against_run, "now", "recorded")


def _row(finding: Finding, limits: Limits) -> list[str]:
    check, limit = CHECKS[finding.check], limits[finding.check]
    bound = "" if limit is None else f"{_SIDES[check.side]}{limit:{check.style.lstrip('+')}}"
    figure = _figure(finding.estimate, check.style)
    return [_status(finding, limits), finding.check, figure, bound if figure else "", finding.text]


def _status(finding: Finding, limits: Limits) -> str:
    status = finding.status(limits)
    return typer.style(status, fg=_COLOURS.get(status))


def _figure(estimate: Estimate | None, style: str) -> str:
    if estimate is None:
        return ""
    style = style.replace(".", "z.")  # no negative zero
    if estimate.interval is None:
        return f"{estimate.value:{style}} [too few]"
    low, high = (f"{end:{style}}" for end in estimate.interval)
    return f"{estimate.value:{style}}" + (f" [{low}, {high}]" if low != high else "")


def _spending(result: Result) -> str:
    sentences = []
    if expense := result.expense:
        times = f"{expense.median_seconds:.2f} s, or {expense.p95_seconds:.2f} s at the 95th percentile"
        sentences.append(f"A verdict takes {times}.")
        if expense.cost_per_thousand:
            sentences.append(f"1,000 answers cost {money(expense.cost_per_thousand)}.")
    else:
        sentences.append(
            "For the other checks, give answers: a labelled file, a file from `infer`, or a run."
        )
    if cost := result.inquiry.cost + (result.rival.inquiry.cost if result.rival else 0):
        sentences.append(f"This audit cost {money(cost)}.")
    return " ".join(sentences)


def _side_by_side(ours: Result, theirs: Result, limits: Limits) -> Iterator[str]:
    def column(result: Result) -> dict[str, str]:
        cells = {
            f.check: f"{_figure(f.estimate, CHECKS[f.check].style)} {_status(f, limits)}"
            for f in result.findings
            if f.estimate
        }
        if expense := result.expense:
            cells["cost of 1,000"] = money(expense.cost_per_thousand) if expense.cost_per_thousand else "-"
            cells["seconds, median"] = f"{expense.median_seconds:.2f}"
            cells["seconds, 95th"] = f"{expense.p95_seconds:.2f}"
        return cells

    yield from ("", typer.style(f"Against `{theirs.subject.name}`, on the same answers", bold=True), "")
    left, right = column(ours), column(theirs)
    names = sorted(left | right, key=lambda name: [*CHECKS, name].index(name))
    rows = [[name, left.get(name, "-"), right.get(name, "-")] for name in names]
    yield from _aligned([["", ours.subject.name, theirs.subject.name], *rows])


def _compared(comparison: Comparison | None, ours: str, theirs: str) -> Iterator[str]:
    if comparison is None:
        return
    table = [["mean score", ours, theirs, "difference [95%]"]]
    for stage in (*comparison.stages, comparison.overall):
        name = (
            "all" if stage is comparison.overall or not stage.steps else "steps {} to {}".format(*stage.steps)
        )
        table.append([name, f"{stage.ours:.2f}", f"{stage.theirs:.2f}", _figure(stage.difference, "+.2f")])
    yield from ("", *_aligned(table), "")
    if comparison.same_order:
        yield f"They order {_figure(comparison.same_order, '.0%')} of the pairs within a group alike."
    if comparison.agreement_lead:
        yield _closer(comparison.agreement_lead, ours, theirs)
    if comparison.widest:
        yield f"They differ most on these ({ours}, {theirs}):"
    for gap in comparison.widest:
        text = gap.text if len(gap.text) <= 70 else f"{gap.text[:67]}..."
        yield f"  {gap.ours:.2f}  {gap.theirs:.2f}  {_printable(gap.origin)}: {text!r}"


def _closer(lead: Estimate, ours: str, theirs: str) -> str:
    if lead.value < 0:
        mirrored = lead.interval and (-lead.interval[1], -lead.interval[0])
        return _closer(Estimate(-lead.value, mirrored, lead.count), theirs, ours)
    by = f"by {_figure(lead, '.0%')} of the pairs"
    if lead.interval and lead.interval[0] > 0:
        return f"`{ours}` is closer to the labels, {by}."
    return f"Neither is clearly closer to the labels: `{ours}` leads {by}."


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    def width(cell: str) -> int:
        return len(_STYLE.sub("", cell))

    widths = [max(map(width, column)) for column in zip(*table, strict=True)]
    for row in table:
        yield "  ".join(cell + " " * (n - width(cell)) for cell, n in zip(row, widths, strict=True)).rstrip()
