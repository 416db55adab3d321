import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from judgeloop_common.errors import InputError


def read(path):
    return pq.read_table(path).to_pylist()


def titles(path):
    return [row["extra_info"]["title"] for row in read(path)]


def test_rows_are_shuffled_split_and_written_in_verls_schema(cli, write, raw_row):
    raw = write("raw.jsonl", [raw_row(number) for number in range(300)])
    cli("prepare", "abforge_task2", raw, "--out", "a", "--val-rows", 20)
    train, val = titles("a/train.parquet"), titles("a/val.parquet")
    in_order = [f"Title {number}" for number in range(300)]
    assert (len(val), sorted(train + val)) == (20, sorted(in_order))
    assert val + train != in_order

    row = read("a/train.parquet")[-1]
    extra = row["extra_info"]
    assert (row["data_source"], row["reward_model"]["ground_truth"]) == ("abforge_task2", "Remove the gate.")
    assert (extra["split"], extra["index"], extra["rubric"]) == ("train", 279, raw_row(0)["Rubric"])
    [message] = row["prompt"]
    assert extra["paper_context"] in message["content"]
    assert extra["goal"] in message["content"]
    assert "emove" not in message["content"], "neither the rubric nor the reference plan may reach the policy"

    cli("prepare", "abforge_task2", raw, "--out", "b", "--val-rows", 20, "--seed", 1)
    assert titles("b/val.parquet") != val


def test_the_export_with_lower_case_keys_gives_the_same_files(cli, write, raw_row):
    rows = [raw_row(number) for number in range(5)]
    for name, raw in {"a": rows, "b": [{key.lower(): row[key] for key in row} for row in rows]}.items():
        cli("prepare", "abforge_task1", write(f"{name}.jsonl", raw), "--out", name, "--val-rows", 1)
    assert read("a/train.parquet") == read("b/train.parquet")


@pytest.mark.parametrize(("task", "limit"), [("abforge_task1", 50_000), ("abforge_task2", 60_000)])
def test_a_long_paper_is_cut_only_for_the_policy_and_its_braces_stay_text(cli, write, raw_row, task, limit):
    cli(
        "prepare",
        task,
        write("raw.jsonl", [raw_row(0) | {"Content": "{goal}" * 20_000}]),
        "--out",
        "a.parquet",
    )
    [row] = read("a.parquet")
    assert row["extra_info"]["paper_context"] == "{goal}" * 20_000
    assert row["prompt"][0]["content"].count("{goal}") == limit // 6


@pytest.fixture
def table(raw_row):
    """Rows with the released table's columns. Papers 0 to 2 are task 1's, and papers 2 and 3 task 2's."""
    return [
        {key.lower(): value for key, value in raw_row(number).items() if key != "meta"}
        | {"title": f"T{number}", "year": 2024, "in_sft_task1": number > 3}
        | {"in_rl_task1": number < 3, "in_rl_task2": number in (2, 3) or None}
        for number in range(6)
    ]


@pytest.mark.parametrize("source", ["shards", "table.jsonl", "table.csv"])
def test_only_the_tasks_rl_split_of_the_released_table_is_kept(cli, write, table, source):
    write("table.jsonl", table)
    Path("shards").mkdir()
    for start in (0, 3):
        pq.write_table(pa.Table.from_pylist(table[start : start + 3]), f"shards/{start}.parquet")
    with Path("table.csv").open("w", newline="") as file:
        csv.writer(file).writerows([table[0], *(row.values() for row in table)])

    said = cli("prepare", "abforge_task1", source, "--out", "one", "--val-rows", 1)
    assert sorted(titles("one/train.parquet") + titles("one/val.parquet")) == ["T0", "T1", "T2"]
    assert "Left out 3" in said and "It is not flagged `in_rl_task1`." in said
    cli("prepare", "abforge_task2", source, "--out", "two.parquet")
    assert titles("two.parquet") == ["T2", "T3"]
    assert str(json.loads(read("two.parquet")[0]["extra_info"]["meta"])["year"]) == "2024"


def test_rows_outside_the_split_make_a_benchmark_but_no_training_set(cli, write, table):
    raw = write("bench.jsonl", table[4:])
    cli("prepare", "abforge_task1", raw, "--out", "bench.parquet")
    assert titles("bench.parquet") == ["T4", "T5"]
    with pytest.raises(InputError, match="not flagged `in_rl_task1`"):
        cli("prepare", "abforge_task1", raw, "--out", "out", "--val-rows", 0)
    with pytest.raises(InputError, match="row 1: `in_rl_task1` must be true or false"):
        cli("prepare", "abforge_task1", write("odd.jsonl", [table[0] | {"in_rl_task1": "?"}]), "--out", "out")


def test_rows_that_cannot_be_graded_are_left_out_and_named(cli, write, raw_row):
    rows = [raw_row(number, references) for number, references in enumerate([1, 0, 7, 6, 8])]
    rows += [raw_row(5) | {"Candidates": "<Candidate></Candidate>", "Rubric": "<Rubric></Rubric>"}]
    said = cli("prepare", "abforge_task1", write("raw.jsonl", rows).name, "--out", "one.parquet")
    assert titles("one.parquet") == ["Title 0", "Title 3"]
    assert "Left out 1, such as raw.jsonl, row 2: It has no Candidates." in said
    assert "Left out 2, such as raw.jsonl, row 3: It has more than 6 references." in said
    assert "row 6" in said
    assert "Left out 1, such as raw.jsonl, row 6" in cli(
        "prepare", "abforge_task2", "raw.jsonl", "--out", "two.parquet"
    )


def test_a_refusal_writes_nothing_and_overwrites_nothing(cli, write, raw_row):
    raw = write("raw.jsonl", [raw_row(0), raw_row(1)])
    with pytest.raises(InputError, match="2 usable rows and --val-rows holds out 100"):
        cli("prepare", "abforge_task1", raw, "--out", "out")
    with pytest.raises(InputError, match="It has no Content or Candidates"):
        cli("prepare", "abforge_task1", write("other.jsonl", [{"prompt": "a"}]), "--out", "out")
    mine = write("out/val.parquet", [{"mine": 1}])
    with pytest.raises(InputError, match=r"val\.parquet exists already"):
        cli("prepare", "abforge_task1", raw, "--out", "out", "--val-rows", 1)
    assert [path.name for path in Path("out").iterdir()] == ["val.parquet"]
    assert mine.read_text() == '{"mine": 1}\n'


def test_the_supervised_split_has_the_rl_prompt_and_abforges_answer_format(cli, write):
    def paper(number, **changes):
        texts = dict.fromkeys(("global_cot", "global_result", "detail_think", "detail_plan", "goal"), "x")
        flags = {"in_sft_task1": True, "sft_run_task1": number != 0, "in_sft_task2": number < 2}
        return {"title": f"Paper {number}", "content": "Body", **texts, **flags, **changes}

    write("raw.jsonl", [paper(0), paper(1), paper(2), paper(3, global_cot="")])
    cli("prepare", "abforge_task1_sft", "raw.jsonl", "--out", "one", "--val-rows", "0")
    cli("prepare", "abforge_task2_sft", "raw.jsonl", "--out", "two", "--val-rows", "0")
    assert sorted(titles("one/train.parquet")) == ["Paper 1", "Paper 2"]
    assert sorted(titles("two/train.parquet")) == ["Paper 0", "Paper 1"]
    row = read("two/train.parquet")[0]
    assert row["completion"] == "<Think>\nx\n</Think>\n\n<Proposed_Plan>\nx\n</Proposed_Plan>"
    assert row["data_source"] == "abforge_task2" and "<Goal>\nx\n</Goal>" in row["prompt"]
