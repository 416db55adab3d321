"""How often one model's answers beat another's, by the `pairwise` grader that gives a run its win rate."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from judgeloop.compare.statistics import FEWEST_ROWS, bootstrap_interval
from judgeloop.evaluate.evaluation import SCORES_SUFFIX, Evaluation, Scores, stem_of
from judgeloop.evaluate.tally import Counted, Tally
from judgeloop_client.scorer import Scorer
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import JudgeRecipe
from judgeloop_common.recipe.tasks import PairwiseTask
from judgeloop_common.routing import OVERSEERS, WIN_RATE, matching_tasks
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.records import Group, Verdict
from judgeloop_store.results import Line, appending, lacks_episode, latest_lines, win_share
from judgeloop_trainer.api import Collector, RewardWeights, Scoring

_ANY_TASK = "default" + WIN_RATE
_JUDGE_ALONE = RewardWeights(environment=0, judge=1)


def with_pairwise_judge(recipe: JudgeRecipe) -> JudgeRecipe:
    """Return the recipe with only its NAME@win_rate tasks, and a plain one for each task that has none."""
    own = recipe.judge.tasks
    names = [name + WIN_RATE for name in own if not name.endswith(OVERSEERS)]
    tasks = {name: PairwiseTask(grader="pairwise") for name in (*names, _ANY_TASK)}
    given = {name: task for name, task in own.items() if name.endswith(WIN_RATE)}
    return recipe.model_copy(update={"judge": recipe.judge.model_copy(update={"tasks": tasks | given})})


class _Wins(Scores):
    """A scores file in which each answer's score is its share of the win: 1, a half for a tie, or 0."""

    def add_verdicts(self, group: Group, verdicts: dict[int, Verdict]) -> None:
        own, other = verdicts.values()
        usage = {name: own.usage.get(name, 0) + other.usage.get(name, 0) for name in own.usage | other.usage}
        if own.score is None or other.score is None:
            joined = own if own.score is None else other
        else:
            joined = replace(own, score=win_share(own.score, other.score))
        super().add_verdicts(group, {next(iter(verdicts)): replace(joined, components={}, usage=usage)})


class HeadToHead:
    """A file of outputs against a baseline's. Both are read first, so that no judge starts for a bad one."""

    failed_episodes = 0

    def __init__(self, own: Evaluation, baseline: Evaluation) -> None:
        self._own = own
        self._baseline = baseline
        self.scores = own.outputs.with_name(
            f"{stem_of(own.outputs)}.vs-{stem_of(baseline.outputs)}{SCORES_SUFFIX}"
        )
        self._by_key: dict[str, list[Line]] = defaultdict(list)
        keys_by_prompt = defaultdict(set)
        for line in _played(baseline.outputs):
            self._by_key[line["key"]].append(line)
            keys_by_prompt[_prompt_of(line)].add(line["key"])
        self._key_of_prompt = {prompt: min(keys) for prompt, keys in keys_by_prompt.items() if len(keys) == 1}
        lengths = [(line["tokens"], other["tokens"]) for line, other in self._pairs()]
        self._total, self._unpaired = len(lengths), own.total - len(lengths)
        if 2 * len(lengths) < min(own.total, baseline.total):
            raise InputError(
                f"{own.outputs} and {baseline.outputs} are of different data: only {len(lengths):,} of "
                f"{own.total:,} answers have one to meet. Run each model over the same data."
            )
        self._lengths = [fmean(side) for side in zip(*lengths, strict=True)]

    async def judge(self, scorer: Scorer, at_once: int) -> Tally:
        """Ask only for the comparisons that the scores file lacks, or has as failed."""
        named = {_named_task(line) for line, _ in self._pairs()}
        tasks = {name: _win_rate_task(name, scorer.tasks) for name in named}
        against = self._baseline.settings["outputs"]
        # With the baseline in each hash, `compare` takes only win rates over the same one.
        hashes = {task.name: f"{task.grader_hash}+{against}" for task in tasks.values()}
        scoring = Scoring(scorer, dict.fromkeys(hashes, _JUDGE_ALONE), stops_on_refusal=True)
        settings = self._own.settings | {"against": against, "graders": dict(sorted(hashes.items()))}
        with appending(self.scores, "scores", settings | {"rows": self._total, "samples": 1}) as file:
            wins, waiting = _Wins(file), []
            for line, other in self._pairs():
                if wins.tally.status(line) in (None, "failed"):
                    waiting.append((line, other))
                elif wins.tally.status(line) == "scored":  # since all that are left may fail
                    group = self._group(line, other, tasks[_named_task(line)].name)
                    for sample in group.samples.values():
                        sample.verdict = Verdict("scored", None)
                    scoring.remember(group)

            def groups() -> Iterator[Group]:
                for line, other in waiting:
                    wins.expect(line, task := tasks[_named_task(line)].name)
                    yield self._group(line, other, task)

            await Collector(scoring=scoring).complete_all(
                groups(),
                wins,
                None,
                at_once=at_once,
                progress=lambda: f"{len(wins.tally.verdicts):,} of {self._total:,} comparisons",
            )
        return wins.tally

    def describe(self, tally: Tally) -> list[str]:
        """Lengths are shown too, since judges tend to prefer the longer answer."""
        own, other = self._lengths
        lines = tally.lines(_win_rate, with_components=False)
        lines.append(f"  tokens in an answer: {own:.0f}, against {other:.0f}")
        if self._unpaired:
            lines.append(f"  left out, for lack of an episode or of an answer to meet: {self._unpaired:,}")
        return lines

    def _pairs(self) -> Iterator[tuple[Line, Line]]:
        """Pair a row's first answer with the baseline's first, and so on around."""
        met = Counter[str]()
        for line in sorted(_played(self._own.outputs), key=lambda line: (line["row"], line["sample"])):
            key = line["key"]
            if key not in self._by_key and "episode" not in line:  # a file from elsewhere has other fields
                key = self._key_of_prompt.get(_prompt_of(line))
            if others := sorted(self._by_key.get(key, ()), key=lambda line: (line["row"], line["sample"])):
                yield line, others[met[key] % len(others)]
                met[key] += 1

    def _group(self, line: Line, other: Line, task: str) -> Group:
        group = self._own.group(line, task)
        [rival] = self._baseline.group(other, task).samples.values()
        rival.index = line["sample"] + 1
        group.samples[rival.index] = rival
        return group


def _played(outputs: Path) -> Iterator[Line]:
    return (line for line in latest_lines(outputs, "outputs") if not lacks_episode(line))


def _prompt_of(line: Line) -> tuple[str, ...]:
    return line["prompt"], *line.get("images", ())


def _named_task(line: Line) -> str | None:
    return line["episode"]["environment"] if "episode" in line else line["task"]  # type: ignore[no-any-return]


def _win_rate_task(name: str | None, served: Mapping[str, pb.TaskInfo]) -> pb.TaskInfo:
    """Return NAME@win_rate for the task that a row names, or for the only task if it names none."""
    watched = [
        each.removesuffix(WIN_RATE) for each in served if each.endswith(WIN_RATE) and each != _ANY_TASK
    ]
    matches = matching_tasks(name, watched) if name else watched if len(watched) == 1 else []
    if task := served.get(max(matches, key=len) + WIN_RATE if matches else _ANY_TASK):
        return task
    raise InputError(
        f"The running judge has no task `{name or 'NAME'}{WIN_RATE}`. Give it one with `grader: pairwise`, "
        "or unset judge.url and REWARD_URL."
    )


def _win_rate(verdicts: Sequence[Counted]) -> str:
    by_row = defaultdict(list)
    for verdict in verdicts:
        if verdict.score is not None:
            by_row[verdict.key].append(verdict.score)
    shares = [share for row in by_row.values() for share in row]
    wins, losses = sum(share > 0.5 for share in shares), sum(share < 0.5 for share in shares)
    counts = f"{wins:,} won, {len(shares) - wins - losses:,} tied, {losses:,} lost"
    if unjudged := len(verdicts) - len(shares):
        counts += f", {unjudged:,} without a verdict"
    if not shares:
        return f"no win rate ({counts})"
    rows = [fmean(by_row[key]) for key in sorted(by_row)]
    # One more win and one more loss keep the interval open when all rows agree.
    interval = bootstrap_interval([*rows, 0, 1]) if len(rows) >= FEWEST_ROWS else None
    bounds = f"[{interval[0]:.1%}, {interval[1]:.1%}]" if interval else "[too few]"
    return f"win rate {fmean(rows):.1%} {bounds} ({counts})"
