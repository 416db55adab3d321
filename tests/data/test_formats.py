"""Files as people save them read the same as clean ones, and broken ones are refused by row."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from judgeloop_common.errors import InputError
from judgeloop_store.data import json_rows
from judgeloop_store.data.text import MAX_ROW_CHARACTERS, read_lines

ROWS = [
    {"prompt": 'Café: say "hi", twice;\nthen stop', "reference": "0", "topic": "€"},
    {"prompt": "=1+1", "reference": "007", "topic": "b"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter=",", header=("prompt", "reference", "topic")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *map(dict.values, ROWS)])
    return text.getvalue()


SAVED = {
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-unmarked.jsonl": JSONL.encode("utf-16-le"),
    "windows.jsonl": JSONL.replace("\n", "\r\n").encode("cp1252"),
    "blank-rows.jsonl": "\n" + JSONL.replace("\n", "\n  \n{}\n"),
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in JSONL.splitlines()),
    "capitals.JSONL": JSONL.replace('"prompt"', '"Prompt"').replace('"topic"', '" TOPIC"'),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": as_csv(),
    "excel.csv": as_csv(";").replace("\n", "\r\n").encode("cp1252"),
    "excel-unicode.txt": as_csv("\t").encode("utf-16"),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    "rows.csv.bz2": bz2.compress(as_csv().encode()),
    "rows.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "hint.csv": "sep=;\n" + as_csv(";"),
    "titled.csv": "Prompts, second draft\n,,\n" + as_csv() + ",,\n\n",
    "preamble.csv": "Task,capitals\n" + as_csv(),
    "capitals.csv": as_csv(header=("Prompt", " REFERENCE ", "Topic")).encode("utf-8-sig"),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_reads_as_the_clean_one(load, write, name):
    dataset = load(write(name, SAVED[name]))
    assert [{"prompt": row.prompt, "reference": row.reference, **row.extra} for row in dataset] == ROWS
    assert dataset.digest == load(write("clean.jsonl", JSONL)).digest


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("place", [2**14 - 1, 2**20])
def test_an_accent_far_into_a_file_is_read_rightly(write, encoding, place):
    text = ("plain\n" * place)[:place] + "\u201cé\u201d €\n" + "plain\n" * 9
    assert "".join(read_lines(write("late.csv", text.encode(encoding)))) == text


def test_a_guessed_code_page_is_reported_once(load, write, caplog):
    load(write("windows.jsonl", SAVED["windows.jsonl"] * 2))
    [warning] = caplog.messages
    assert "windows.jsonl is not UTF-8" in warning and "Café" in warning


def test_parquet_reads_as_the_clean_one(load, write, tmp_path):
    table = pa.Table.from_pylist([row | {"unused": None, "nan": float("nan")} for row in ROWS])
    pq.write_table(table, tmp_path / "rows.parquet")
    assert load(tmp_path / "rows.parquet").digest == load(write("clean.jsonl", JSONL)).digest


def test_arrow_and_a_saved_dataset_read_as_the_clean_one(load, write, tmp_path):
    table, clean = pa.Table.from_pylist(ROWS), load(write("clean.jsonl", JSONL)).digest
    (tmp_path / "saved/train").mkdir(parents=True)
    for name in ("saved/dataset_dict.json", "saved/train/state.json", "saved/train/cache-1.arrow"):
        write(name, "{}")
    for name, new in (("saved/train/data-00000-of-00001.arrow", pa.ipc.new_stream), ("a", pa.ipc.new_file)):
        with new(tmp_path / name, table.schema) as file:
            file.write_table(table)
    assert [load(tmp_path / name).digest for name in ("saved", "saved/train", "a")] == [clean] * 3
    with pytest.raises(InputError, match=r"no split `test`.*one of: train"):
        load({"path": tmp_path / "saved", "split": "test"})


def test_a_cell_that_looks_like_a_header_stays_a_cell(load, write):
    cell = "Read this table:\nprompt,reference,task\n1,2,3"
    assert [row.prompt for row in load(write("a.csv", f'prompt\n"{cell}"\nplain\n'))] == [cell, "plain"]
    rows = load(write("b.csv", "prompt,kind\nmessages; task; reference,list\ntask,reference\n"))
    assert [row.prompt for row in rows] == ["messages; task; reference", "task"]


GOOD = '{"prompt": "fine"}\n'
BROKEN = {
    "cut.jsonl": (GOOD + '\n{"prompt": "cut sh', "row 3: this is not valid JSON"),
    "unclosed.jsonl": (GOOD + '{"prompt": "a"\n' + GOOD, "row 2: this is not valid JSON"),
    "python.jsonl": ("{'prompt': 'a'}\n", "row 1: this is not valid JSON"),
    "twice.jsonl": (GOOD + '{"prompt": "a", "prompt": "b"}', "row 2: .*`prompt` is given twice"),
    "cases.jsonl": ('{"prompt": "a", "Prompt": "b"}', "row 1: two columns"),
    "text.jsonl": (GOOD + '"a"\n', "row 2: a row must be an object"),
    "deep.jsonl": ('{"prompt": ' + "[" * 100_000, "row 1: .*recursion"),
    "half.jsonl": (GOOD + '{"prompt": "\\ud83d"}', "row 2: .* is half of a character"),
    "mixed.jsonl": ('{"prompt": "é"}\n'.encode() + b'{"prompt": "\xe9"}', "row 2: this is not UTF-8"),
    "damaged.jsonl": (b'{"prompt": "\xe9"}\n' + '{"prompt": "é"}'.encode(), "row 1: this is not UTF-8"),
    "russian.jsonl": ('{"prompt": "Привет"}'.encode("cp1251"), "row 1: .*Save the file as UTF-8"),
    "cut.json": (json.dumps(ROWS)[:-1], "row 2: a comma or the closing ]"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-9], "damaged or cut short"),
    "cut.jsonl.zst": (pa.compress(JSONL.encode(), "zstd", asbytes=True)[:-9], "damaged or cut short"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-9], "damaged or cut short"),
    "cut.arrow": (b"ARROW1 and no more", "not a whole Arrow file"),
    "empty.jsonl": ("\n", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "comma.csv": ("prompt,reference\na,1\nwell, then,2\n", "row 3: it has 3 cells and the header has 2"),
    "quote.csv": ('prompt,reference\na,1\n"b,2\nc,3\n', "row 3: this is not valid CSV"),
    "inches.tsv": ('prompt\treference\n"Twelve\t1\nor 12"\t2\n', "row 2: a quote at the start of a cell"),
    "twice.csv": ("prompt,prompt\na,b\n", "row 1: two columns are called `prompt`"),
    "headless.csv": ("What is 2+2?,4\n", "no header names"),
    "book.xlsx": (b"PK\x03\x04...", "Export it as CSV"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (b"PAR1 and no more", "not a whole parquet file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_file_is_refused_by_name_row_and_cause(load, write, cache_home, name):
    content, cause = BROKEN[name]
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load(write(name, content))
    assert not list(cache_home.rglob("*.partial"))


def test_an_enormous_row_is_refused(load, write):
    with pytest.raises(InputError, match="row 2: a row may have 16,777,216 characters at most"):
        load(write("big.jsonl", GOOD + json.dumps({"prompt": "x" * 3 * MAX_ROW_CHARACTERS})))


_VALUES = st.recursive(st.none() | st.booleans() | st.integers() | st.text(), st.lists, max_leaves=5)


@given(
    st.lists(st.dictionaries(st.text(), _VALUES, max_size=3), max_size=5), st.integers(1, 9), st.booleans()
)
def test_json_reads_the_same_wherever_the_window_ends(rows, size, as_array):
    text = json.dumps(rows, indent=1) if as_array else "\n".join(map(json.dumps, rows))
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_AHEAD", 1)
        assert list(json_rows.read_json(pieces)) == list(enumerate(rows, 1))
