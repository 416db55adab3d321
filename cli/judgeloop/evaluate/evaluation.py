"""A verdict for each answer or episode in a file from `infer`, got by the collector that training uses."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from judgeloop.evaluate.tally import Tally, mean_score
from judgeloop_client.scorer import Scorer
from judgeloop_common.errors import InputError
from judgeloop_common.routing import resolve_task
from judgeloop_common.v1 import judge_pb2 as pb
from judgeloop_store.image_files import image_path
from judgeloop_store.images import ContextImage
from judgeloop_store.records import VALIDATION_EPOCH, Group, Sample, Usage, Verdict
from judgeloop_store.results import (
    Line,
    ResultFile,
    SampleId,
    appending,
    changed_settings,
    file_digest,
    image_folder,
    lacks_episode,
    latest_lines,
    read_header,
    read_lines,
    sample_id,
    set_aside,
)
from judgeloop_store.run.codecs import decode_outcome, encode_verdict
from judgeloop_trainer.api import Collector, RewardWeights, Scoring

log = logging.getLogger(__name__)

SCORES_SUFFIX = ".scores.jsonl"

_COPIED = ("row", "sample", "key", "origin", "tokens", "truncated")
_SAMPLING = ("temperature", "top_p", "max_new_tokens", "stop")


def stem_of(outputs: Path) -> str:
    return outputs.name.removesuffix(".jsonl")


class Scores:
    """A scores file as the collector's log. It has a line for each verdict, and no samples."""

    def __init__(self, file: ResultFile) -> None:
        self.path = file.path
        self.tally = Tally()
        self._file = file
        self._awaited: dict[SampleId, Line] = {}
        for line in read_lines(file.path, "scores"):
            self.tally.add(line)

    def expect(self, output: Line, task: str) -> None:
        """Keep what a verdict's line copies from its answer's, until the verdict comes."""
        self._awaited[sample_id(output)] = {key: output[key] for key in _COPIED} | {"task": task}

    def add_verdicts(self, group: Group, verdicts: dict[int, Verdict]) -> None:
        for index, verdict in verdicts.items():
            line = self._awaited.pop((group.row, index)) | encode_verdict(verdict)
            self._file.append(line)
            self.tally.add(line)
            self.add_usage(verdict.usage)

    def add_usage(self, usage: Usage) -> None:
        self.tally.cost += usage.get("cost", 0)

    def store_images(self, images: object) -> None:
        raise AssertionError("eval samples nothing")

    def add_sample(self, group: Group, sample: Sample) -> Sample:
        raise AssertionError("eval samples nothing")


class Evaluation:
    """One file of outputs. Reading it comes first, so that a bad one is refused before a judge starts."""

    def __init__(self, outputs: Path) -> None:
        self.outputs = outputs
        self.scores = outputs.with_name(stem_of(outputs) + SCORES_SUFFIX)
        header = read_header(outputs, "outputs")
        self._environments: dict[str, Line] = header["environments"]
        self.total, found = header["rows"] * header["samples"], 0
        self._row_tasks: set[str | None] = set()
        """The tasks that the single-turn rows name."""
        self.failed_episodes = 0
        for line in latest_lines(outputs, "outputs"):
            found += 1
            self.failed_episodes += lacks_episode(line)
            if "episode" not in line:
                self._row_tasks.add(line["task"])
        if found < self.total:
            raise InputError(
                f"{outputs} has {found} of {self.total} answers. Run `infer` again to finish it."
            )
        self.settings = {key: header[key] for key in ("model", "adapter", "rows", "samples")} | {
            "outputs": file_digest(outputs),
            "sampling": {key: header[key] for key in _SAMPLING if key in header},
        }

    async def judge(self, scorer: Scorer, at_once: int) -> Tally:
        """Ask only for the verdicts that the scores file lacks, or has as failed."""
        graders = self._graders(scorer.tasks)
        still_valid = self._set_aside_if_corrected(graders)
        hashes = {name: graders[name].grader_hash for name in sorted(graders)}
        weights = {
            name: RewardWeights(environment=each["reward_weight"], judge=each["judge_weight"])
            for name, each in self._environments.items()
        }
        scoring = Scoring(scorer, weights, stops_on_refusal=True)
        with appending(self.scores, "scores", self.settings | {"graders": hashes}) as file:
            for line in still_valid:
                file.append(line)
            scores = Scores(file)
            self._recall(scoring, scores.tally, scorer.tasks)
            await Collector(scoring=scoring).complete_all(
                self._unscored_groups(scores, scorer.tasks),
                scores,
                None,
                at_once=at_once,
                progress=lambda: f"{len(scores.tally.verdicts):,} of {self.total:,} verdicts",
            )
        return scores.tally

    def describe(self, tally: Tally) -> list[str]:
        return tally.lines(mean_score, with_components=True)

    def _graders(self, served: Mapping[str, pb.TaskInfo]) -> dict[str, pb.TaskInfo]:
        """Return what decides the scores of each task in the file. An environment is a task of its own."""
        tasks = [served[resolve_task(name, served)] for name in self._row_tasks]
        for name, environment in self._environments.items():
            judged = served[resolve_task(name, served)] if environment["judge_weight"] else None
            tasks.append(_environment_task(name, environment["hash"], judged))
        for task in tasks:
            if task.needs_group:
                raise InputError(
                    f"The task `{task.name}` ranks a group's answers against each other, so its scores say "
                    "nothing across models. Evaluate with a grader that scores one answer at a time."
                )
        return {task.name: task for task in tasks}

    def _recall(self, scoring: Scoring, tally: Tally, served: Mapping[str, pb.TaskInfo]) -> None:
        """Show the scorer an answer of each task that was scored, since all that are left may fail."""
        scored = (line for line in latest_lines(self.outputs, "outputs") if tally.status(line) == "scored")
        for line in {line["task"]: line for line in scored}.values():
            group = self._group(line, served)
            group.samples[line["sample"]].verdict = Verdict("scored", None)
            scoring.remember(group)

    def _unscored_groups(self, scores: Scores, served: Mapping[str, pb.TaskInfo]) -> Iterator[Group]:
        for line in latest_lines(self.outputs, "outputs"):
            if scores.tally.status(line) in (None, "failed"):
                group = self._group(line, served)
                scores.expect(line, group.task)
                yield group

    def _group(self, line: Line, served: Mapping[str, pb.TaskInfo]) -> Group:
        episode = line.get("episode")
        return self.group(line, episode["environment"] if episode else resolve_task(line["task"], served))

    def group(self, line: Line, task: str) -> Group:
        """Make a group of this one answer. Tokens that the file has only counted are -1."""
        episode = line.get("episode")
        sample = Sample(
            index=line["sample"],
            version=0,
            tokens=np.array(line.get("token_ids") or [-1] * line["tokens"], np.int32),
            logprobs=np.zeros(line["tokens"], np.float32),
            truncated=line["truncated"],
            text=line["response"],
            outcome=decode_outcome(episode) if episode else None,
            images=self._images(episode or {}),
        )
        return Group(
            id=line["row"],
            slot=line["row"],
            epoch=VALIDATION_EPOCH,
            row=line["row"],
            origin=line["origin"],
            task=task,
            prompt=line["prompt"],
            prompt_ids=np.empty(0, np.int32),
            reference=line["reference"],
            extra=line["extra"],
            original=line.get("original", {}),
            messages=[] if episode else None,
            images=self._images(line),
            samples={sample.index: sample},
        )

    def _images(self, record: Line) -> list[ContextImage]:
        folder, placeholder = image_folder(self.outputs), np.array([-1], np.int32)
        return [
            ContextImage(name, placeholder, image_path(folder, name)) for name in record.get("images", ())
        ]

    def _set_aside_if_corrected(self, tasks: Mapping[str, pb.TaskInfo]) -> Iterator[Line]:
        """Move away a scores file whose graders have been corrected since, so that no mean mixes the two.

        Returns its verdicts from the graders that were not corrected.
        """
        if not (self.scores.is_file() and self.scores.stat().st_size):
            return iter(())
        header = read_header(self.scores, "scores")
        stored = header["graders"]
        changed = {name: task for name, task in tasks.items() if stored.get(name) != task.grader_hash}
        only_corrected = all(stored.get(name) in task.corrections for name, task in changed.items())
        if not (changed and only_corrected) or changed_settings(header, self.settings):
            return iter(())  # `appending` goes on with it, or names the difference
        stem = self.scores.name.removesuffix(SCORES_SUFFIX)
        earlier = self.scores.with_name(f"{stem}.uncorrected-{file_digest(self.scores)[:8]}{SCORES_SUFFIX}")
        set_aside(self.scores, earlier)
        for name, task in changed.items():
            log.warning(
                "`%s` is scored again, since its grader has been corrected. %s The earlier scores are in %s.",
                *(name, task.corrections[stored[name]], earlier),
            )
        return (line for line in read_lines(earlier, "scores") if line["task"] not in changed)


def _environment_task(name: str, environment_hash: str, judged: pb.TaskInfo | None) -> pb.TaskInfo:
    """Describe an environment, together with the task that judges its episodes, as one grader."""
    if judged is None:
        return pb.TaskInfo(name=name, grader_hash=environment_hash)
    return pb.TaskInfo(
        name=name,
        grader_hash=f"{environment_hash}+{judged.grader_hash}",
        needs_group=judged.needs_group,
        corrections={f"{environment_hash}+{old}": what for old, what in judged.corrections.items()},
    )
