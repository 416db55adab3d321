"""Reads the responses to audit from a labelled file, a file from `infer` or a run, or else only the rows."""

import json
import math
import random
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from pathlib import Path

from judgeloop.audit.groups import AuditGroup, Response
from judgeloop.audit.labelled import RowReader, read_score
from judgeloop_common.errors import InputError
from judgeloop_common.recipe.data import DataConfig, RowFormat
from judgeloop_store.data.formats import blaming
from judgeloop_store.data.locations import find_files
from judgeloop_store.images import read_image_files
from judgeloop_store.records import Group
from judgeloop_store.results import lacks_episode, numbered_latest_lines, read_header, read_images
from judgeloop_store.run import layout
from judgeloop_store.run.documents import is_run
from judgeloop_store.run.reader import RunReader
from judgeloop_store.run.rollout_log import RolloutLog


def read_groups(
    location: str | None,
    data: DataConfig | None,
    columns: Mapping[str, str],
    rows: int,
    task: str | None = None,
) -> Iterator[AuditGroup]:
    """Yield the groups at `location`, or the recipe's rows without responses if that is None.

    A prompt may come several times, with other responses. A run gives little more than `rows` groups.
    """
    if location is None:
        yield from recipe_rows(data)
    elif is_run(Path(location)):
        yield from _run_groups(RunReader(Path(location)), rows)
    else:
        reader = (
            RowReader(_row_formats(data, task), columns, data.max_image_pixels)
            if data
            else RowReader([RowFormat()], columns)
        )
        for name, path in find_files(location).items():
            yield from _inferred(name, path) if _is_from_infer(path) else reader.answered(name, path)


def _row_formats(data: DataConfig, task: str | None) -> list[RowFormat]:
    """Return the formats of the task's own sources, or of all sources if it has none."""
    own = [source for source in data.train if task and source.task == task]
    return [data.row_format(source) for source in own or data.train]


def recipe_rows(data: DataConfig | None) -> Iterator[AuditGroup]:
    """Yield the rows of `data.train`, each with a stand-in for a response."""
    if data is None:
        raise InputError("The recipe has no `data`, so name some answers: judgeloop audit RECIPE ANSWERS.")
    for source in data.train:
        reader = RowReader([data.row_format(source)], {}, data.max_image_pixels)
        found = find_files(source.path, source.subset, data.split_names(source))
        files = (reader.unanswered(name, path) for name, path in found.items())
        for group in islice(chain.from_iterable(files), source.limit):
            group.task = source.task or group.task
            yield group


def _is_from_infer(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(32).startswith(
                (b'{"format": "judgeloop.outputs', b'{"format": "judgeloop.scores')
            )
    except OSError:
        return False  # the reader says what is wrong


def _inferred(name: str, path: Path) -> Iterator[AuditGroup]:
    read_header(path, "outputs")
    for number, line in numbered_latest_lines(path, "outputs"):
        if lacks_episode(line):
            continue
        with blaming(name, number):
            label = None if line.get("score") is None else read_score("score", line["score"])
        task, images = line["task"], list[bytes]()
        if episode := line.get("episode"):
            judged = episode["images"][len(episode["images"]) - episode["images_judged"] :]
            task, images = episode["environment"], read_images(path, {"images": judged})
        response = Response(
            text=line["response"],
            extra_json=json.dumps(line["extra"]),
            tokens=line["tokens"],
            truncated=line["truncated"],
            origin=f"{name}, row {number}",
            label=label,
            images=tuple(images),
        )
        yield AuditGroup(
            task,
            line["prompt"],
            line["reference"],
            [response],
            identity=line["key"],
            read_images=partial(read_images, path, line),
            original=line.get("original", {}),
        )


def _run_groups(run: RunReader, rows: int) -> Iterator[AuditGroup]:
    """Yield groups from steps spread evenly over the run. A long run's logs are too large to read all."""
    logged = run.logged_steps("train")
    if not logged:
        raise InputError(f"The run {run.path} has no samples in {layout.ROLLOUTS}/.")
    count = min(rows, len(logged))
    positions = (round(number * (len(logged) - 1) / max(count - 1, 1)) for number in range(count))
    for step in (logged[position] for position in positions):
        path, taken = run.log_path("train", step), Counter[str]()
        groups = [
            group
            for group in RolloutLog.read(path).groups.values()
            if not all(s.lacks_episode for s in group.in_order())
        ]
        for group in random.Random(step).sample(groups, len(groups)):
            taken[group.task] += 1
            if taken[group.task] <= math.ceil(rows / count):
                yield _logged(group, step)


def _logged(group: Group, step: int) -> AuditGroup:
    extra, where = json.dumps(group.extra), f"step {step}, group {group.id}"
    answers = [
        Response(
            sample.text,
            extra,
            len(sample.tokens),
            sample.truncated,
            f"{where}, sample {sample.index}",
            recorded=sample.judge_score,
            images=tuple(read_image_files(sample.judged_images)),
        )
        for sample in group.in_order()
        if not sample.lacks_episode
    ]
    return AuditGroup(
        group.task,
        group.prompt,
        group.reference,
        answers,
        step=step,
        identity=where,
        read_images=partial(read_image_files, group.images),
        original=group.original,
    )
