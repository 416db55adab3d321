from pathlib import Path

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
def test_a_long_paper_is_cut_and_its_braces_stay_text(cli, write, raw_row, task, limit):
    cli(
        "prepare",
        task,
        write("raw.jsonl", [raw_row(0) | {"Content": "{goal}" * 20_000}]),
        "--out",
        "a.parquet",
    )
    [row] = read("a.parquet")
    assert row["extra_info"]["paper_context"] == ("{goal}" * 20_000)[:limit]
    assert row["prompt"][0]["content"].count("{goal}") == limit // 6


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
