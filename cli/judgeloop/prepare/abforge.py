"""Converts a raw row of one of ABForge's tasks to one for RL, in verl's schema, or for supervised tuning."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from judgeloop_common.errors import InputError
from judgeloop_store.data.columns import column_name, look_up

MAX_REFERENCES = 6
"""How many reference objectives a row of task 1 may have."""

_META_COLUMNS = ("title", "venue", "year", "pdf_url")
"""The released table has these where the earlier exports have `meta`."""
_YES = {"true", "t", "yes", "y", "1", "1.0"}
_NO = {"false", "f", "no", "n", "0", "0.0", "", "none", "null", "nan"}

_OBJECTIVES_PROMPT = """\
Here is a research paper without its ablation studies.

<Paper>
{paper_context}
</Paper>

Decide which ablations this paper needs. Each should isolate one specific component or design choice of \
this paper's method and ask one question about it. Name each component once, the most important first.

Reason inside <Think></Think>. Then give two to six pairs inside <Result></Result>, in this form:

<Result>
- Target Module: the component
    - Research Question: one sentence
</Result>"""

_PLAN_PROMPT = """\
Here is a research paper without its ablation studies, and the goal of one ablation.

<Paper>
{paper_context}
</Paper>

<Goal>
{goal}
</Goal>

Design the experiment that meets this goal, in enough detail for a colleague to run it.

Reason inside <Think></Think>. Then give the plan inside <Proposed_Plan></Proposed_Plan>, in this form:

<Proposed_Plan>
Objective: the claim that the experiment tests
Baseline Setup: the system that each variant is compared with
Variants: what each one changes, and what that isolates
Fixed Protocols & Metrics: what stays the same, and what is measured
</Proposed_Plan>"""


@dataclass(frozen=True)
class TaskConverter:
    """How the raw rows of one of ABForge's tasks are chosen, and turned into prompts and fields."""

    name: str
    prompt: str
    content_characters: int
    """How much of the paper the policy is shown. The judge is shown all of it."""
    split_flag: str
    """The column of the released table that marks the papers of this task's split."""
    required: Mapping[str, str]
    """The raw column of each field in extra_info."""
    ground_truth: str
    """The field that verl's schema repeats as the ground truth."""

    @property
    def schema(self) -> pa.Schema:
        texts = dict.fromkeys([*self.required, self.ground_truth, "title", "meta", "split"], pa.string())
        return pa.schema(
            {
                "data_source": pa.string(),
                "prompt": pa.list_(pa.struct({"role": pa.string(), "content": pa.string()})),
                "ability": pa.string(),
                "reward_model": pa.struct({"style": pa.string(), "ground_truth": pa.string()}),
                "extra_info": pa.struct(texts | {"index": pa.int64()}),
            },
            metadata={"judgeloop.format_version": "1"},
        )

    def in_split(self, record: Mapping[str, Any]) -> bool:
        """Return whether the row is in this task's split. Every row of an export without flags is."""
        columns = {column_name(name): value for name, value in record.items()}
        if not any(name.startswith(("in_rl_task", "in_sft_task")) for name in columns):
            return True
        name = self.flag_among(columns)
        flag = str(columns.get(name)).strip().lower()
        if flag not in _YES | _NO:
            raise InputError(f"`{name}` must be true or false, not {flag[:40]!r}.")
        return flag in _YES

    def flag_among(self, columns: Collection[str]) -> str:
        """Return the column that says whether a row with these columns is in the split."""
        return self.split_flag

    def missing(self, raw: Mapping[str, Any]) -> list[str]:
        return [column for column in self.required.values() if not _text(raw, column).strip()]

    def convert(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        columns = {self.ground_truth: self.ground_truth, **self.required}
        extra = {field: _text(raw, column) for field, column in columns.items()}
        described = {column: raw[column] for column in _META_COLUMNS if column in raw}
        extra["title"] = _text(raw, "meta.title") or _text(raw, "title")
        extra["meta"] = _text(raw, "meta") or json.dumps(described, ensure_ascii=False, default=str)
        shown = extra | {"paper_context": extra["paper_context"][: self.content_characters]}
        return {
            "data_source": self.name,
            "prompt": [{"role": "user", "content": self.prompt.format_map(shown)}],
            "ability": "ablation_design",
            "reward_model": {"style": "model", "ground_truth": extra[self.ground_truth]},
            "extra_info": extra,
        }


@dataclass(frozen=True)
class SupervisedConverter(TaskConverter):
    """Makes a prompt and a `completion` of a task's supervised split. The prompt is the one that RL uses."""

    result_tag: str = ""

    @property
    def schema(self) -> pa.Schema:
        extra = {"title": pa.string(), "split": pa.string(), "index": pa.int64()}
        texts = dict.fromkeys(("data_source", "prompt", "completion"), pa.string())
        return pa.schema(texts | {"extra_info": pa.struct(extra)}, metadata={"judgeloop.format_version": "1"})

    def flag_among(self, columns: Collection[str]) -> str:
        """The released table also marks the rows that ABForge's own run took, after its filters."""
        taken_by_their_run = self.split_flag.replace("in_sft_", "sft_run_")
        return taken_by_their_run if taken_by_their_run in columns else self.split_flag

    def convert(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        fields = {field: _text(raw, column) for field, column in self.required.items()}
        shown = fields | {"paper_context": fields["paper_context"][: self.content_characters]}
        tag, thinking, result = self.result_tag, fields["thinking"].strip(), fields["result"].strip()
        return {
            "data_source": self.name.removesuffix("_sft"),
            "prompt": self.prompt.format_map(shown),
            "completion": f"<Think>\n{thinking}\n</Think>\n\n<{tag}>\n{result}\n</{tag}>",
            "extra_info": {"title": _text(raw, "meta.title") or _text(raw, "title")},
        }


def _text(raw: Mapping[str, Any], column: str) -> str:
    value = look_up(raw, column)
    if isinstance(value, str | None):
        return value or ""
    if isinstance(value, list) and all(isinstance(item, str) and item.startswith("<") for item in value):
        return "\n".join(value)
    return json.dumps(value, ensure_ascii=False, default=str)


TASKS = {
    task.name: task
    for task in (
        TaskConverter(
            "abforge_task1",
            _OBJECTIVES_PROMPT,
            content_characters=50_000,
            split_flag="in_rl_task1",
            required={"paper_context": "Content", "candidates": "Candidates"},
            ground_truth="candidates",
        ),
        TaskConverter(
            "abforge_task2",
            _PLAN_PROMPT,
            content_characters=60_000,
            split_flag="in_rl_task2",
            required={"paper_context": "Content", "goal": "Goal", "rubric": "Rubric"},
            ground_truth="refined_standard_plan",
        ),
        SupervisedConverter(
            "abforge_task1_sft",
            _OBJECTIVES_PROMPT,
            content_characters=50_000,
            split_flag="in_sft_task1",
            required={"paper_context": "Content", "thinking": "global_cot", "result": "global_result"},
            ground_truth="result",
            result_tag="Result",
        ),
        SupervisedConverter(
            "abforge_task2_sft",
            _PLAN_PROMPT,
            content_characters=60_000,
            split_flag="in_sft_task2",
            required={
                "paper_context": "Content",
                "goal": "Goal",
                "thinking": "detail_think",
                "result": "detail_plan",
            },
            ground_truth="result",
            result_tag="Proposed_Plan",
        ),
    )
}
