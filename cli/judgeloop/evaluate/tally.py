"""What a scores file adds up to, over all and for each task and source."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from judgeloop.tables import aligned, from_here
from judgeloop_store.results import Line, SampleId, sample_id

_COMPONENTS_SHOWN = 12


@dataclass(frozen=True)
class Counted:
    """What is kept of a line of a scores file."""

    key: str
    task: str
    source: str
    status: str
    score: float | None
    components: dict[str, float]


@dataclass
class Tally:
    """The verdicts in a scores file, and what this command has paid for its own."""

    verdicts: dict[SampleId, Counted] = field(default_factory=dict)
    cost: float = 0

    def add(self, line: Line) -> None:
        source = from_here(line.get("origin", "").rpartition(", row ")[0])
        self.verdicts[sample_id(line)] = Counted(
            line["key"], line["task"], source, line["status"], line["score"], line.get("components") or {}
        )

    def status(self, line: Line) -> str | None:
        return self.verdicts[sample_id(line)].status if sample_id(line) in self.verdicts else None

    @property
    def statuses(self) -> Counter[str]:
        return Counter(verdict.status for verdict in self.verdicts.values())

    def lines(self, describe: Callable[[Sequence[Counted]], str], *, with_components: bool) -> list[str]:
        """Describe all verdicts, and then those of each task and source if there are several."""
        verdicts = list(self.verdicts.values())
        tasks, sources = ({getattr(each, kind) for each in verdicts} for kind in ("task", "source"))
        is_one_to_one = len({(each.task, each.source) for each in verdicts}) == len(tasks) == len(sources)
        table = []
        for kind in ["task"] if is_one_to_one else ["task", "source"]:
            parts = defaultdict(list)
            for verdict in verdicts:
                parts[getattr(verdict, kind)].append(verdict)
            for name in sorted(parts):
                components = _components(parts[name]) if with_components and kind == "task" else ""
                if len(parts) > 1 or components:
                    table.append([f"  {kind} {name}", describe(parts[name]), components])
        cost = f", cost {self.cost:.4g}" if self.cost else ""
        return [describe(verdicts) + cost, *aligned(table)]


def mean_score(verdicts: Sequence[Counted]) -> str:
    scores = [verdict.score for verdict in verdicts if verdict.score is not None]
    statuses = sorted(Counter(verdict.status for verdict in verdicts).items(), reverse=True)
    counts = ", ".join(f"{count:,} {status}" for status, count in statuses)
    return f"mean score {fmean(scores):.3f} ({counts})" if scores else f"no score ({counts})"


def _components(verdicts: Sequence[Counted]) -> str:
    """Give each component's mean over the verdicts that have it."""
    values = defaultdict(list)
    for verdict in verdicts:
        for name, value in verdict.components.items():
            values[name].append(value)
    shown = [f"{name} {fmean(values[name]):.3f}" for name in sorted(values)[:_COMPONENTS_SHOWN]]
    return ", ".join([*shown, "..."] if len(values) > len(shown) else shown)
