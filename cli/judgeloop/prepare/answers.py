"""Makes supervised rows of the answers that `eval` scored well."""

import json
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random
from typing import Any

from judgeloop.prepare.splits import Prepared
from judgeloop_common.errors import InputError
from judgeloop_store.data.instructions import TEMPLATE_COLUMN, TOOL_COLUMNS
from judgeloop_store.image_files import image_path
from judgeloop_store.results import Line, image_folder, latest_lines, read_header, sample_id
from judgeloop_store.staging import staging

_SCORES_SUFFIX = ".scores.jsonl"
_IMAGES = "images"


def prepare_answers(files: Sequence[Path], out: Path, min_score: float, val_rows: int, seed: int) -> Prepared:
    """Write each different answer that scored at least `min_score` to train.jsonl or val.jsonl in `out`.

    `val_rows` prompts are held out with all of their answers, so that no prompt is in both files.
    """
    result = Prepared()
    prompts = sorted({line["key"] for file in files for line in _good_answers(file, min_score, result)})
    if len(prompts) <= val_rows:
        advice = "Lower --min-score, or --val-rows." if prompts else "Lower --min-score."
        message = f"{len(prompts)} prompts have an answer that scored at least {min_score:g}. {advice}"
        raise InputError("\n  ".join([message, *result.lines()]))
    held_out = set(Random(seed).sample(prompts, val_rows))
    train, val = out / "train.jsonl", out / "val.jsonl"
    paths = [train, val] if val_rows else [train]
    seen: set[int] = set()
    with staging(*paths) as folder:
        for file in files:
            for line in _good_answers(file, min_score, Prepared()):
                if (identity := hash((line["key"], line["response"]))) in seen:
                    result.left_out["It repeats another answer to its prompt."].append(line["origin"])
                    continue
                seen.add(identity)
                path = val if line["key"] in held_out else train
                with (folder / path.name).open("a", encoding="utf-8") as rows:
                    rows.write(json.dumps(_row(line), ensure_ascii=False) + "\n")
                result.written[path] = result.written.get(path, 0) + 1
                _copy_images(line, image_folder(_outputs_of(file)), out / _IMAGES)
    return result


def _outputs_of(scores: Path) -> Path:
    return scores.with_name(scores.name.removesuffix(_SCORES_SUFFIX) + ".jsonl")


def _good_answers(scores_file: Path, min_score: float, result: Prepared) -> Iterator[Line]:
    """Yield the lines of the outputs file beside `scores_file` that are fit to learn from."""
    read_header(scores_file, "scores")
    read_header(outputs := _outputs_of(scores_file), "outputs")
    verdicts = {
        sample_id(line): (line["key"], line["tokens"], line["score"] if line["status"] == "scored" else None)
        for line in latest_lines(scores_file, "scores")
    }
    for line in latest_lines(outputs, "outputs"):
        key, tokens, score = verdicts.get(sample_id(line), (line["key"], line["tokens"], None))
        if (key, tokens) != (line["key"], line["tokens"]):
            raise InputError(f"{scores_file} scores other answers than {outputs} holds. Run `eval` again.")
        if cause := _why_unfit(line, score, min_score):
            result.left_out[cause].append(line["origin"])
        else:
            yield line


def _why_unfit(line: Line, score: float | None, min_score: float) -> str | None:
    if score is None:
        return "It has no score."
    if score < min_score:
        return f"It scored below {min_score:g}."
    if line["truncated"]:
        return "It was cut off at the token limit."
    if "episode" in line:
        return "It is an episode, whose tools the file does not hold."
    if "messages" not in line and line["prompt"].startswith(("system: ", "user: ")):
        return "Its prompt is only a transcript. Run `infer` again, which writes the messages."
    return None if line["response"].strip() else "It is empty."


def _row(line: Line) -> dict[str, Any]:
    """Any system message is among the `messages` already, so its column is not copied."""
    shown = {*TOOL_COLUMNS, TEMPLATE_COLUMN}
    row = {"prompt": line.get("messages") or [{"role": "user", "content": line["prompt"]}]}
    row |= {"completion": [{"role": "assistant", "content": line["response"]}], "task": line["task"]}
    if "images" in line:
        row["images"] = [f"{_IMAGES}/{name}" for name in line["images"]]
    return row | {name: cell for name, cell in line["extra"].items() if name in shown}


def _copy_images(line: Line, source: Path, target: Path) -> None:
    for name in line.get("images", ()):
        target.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image_path(source, name), image_path(target, name))
