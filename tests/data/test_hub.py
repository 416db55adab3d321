"""Hub datasets, through the real client and a loopback stand-in for the Hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from judgeloop_common.recipe.data import DataConfig

COMMIT = "a" * 40
FILES = {
    f"main/{name}.jsonl": f'{{"prompt": "{name}"}}\n'.encode() for name in ("train-0", "train-1", "test-0")
}
FILES |= {"hard/train.jsonl": b'{"prompt": "hard"}\n'}
CARD = b"""---
configs:
- config_name: main
  default: true
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- {config_name: hard, data_files: hard/train.jsonl}
---
"""

# The client reads HF_ENDPOINT when it is imported, so it needs a process of its own.
FIND = """
import json, sys
from judgeloop_common.errors import JudgeloopError
from judgeloop_store.data.locations import find_files
for location in sys.argv[1:]:
    location, subset, *splits = [*location.split(), "-", "train"][: max(len(location.split()), 3)]
    try:
        files = find_files(location, subset.strip("-"), splits)
        print(json.dumps({name: path.read_text() for name, path in files.items()}))
    except JudgeloopError as error:
        print(json.dumps([error.exit_code, str(error)]))
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        status, headers, body = 200, {"X-Repo-Commit": COMMIT}, b"{}"
        files = FILES | ({"README.md": CARD} if "/lab/sums-with-card" in path else {})
        if "/lab/sums" not in path:
            status, headers = 404, {"X-Error-Code": "RepoNotFound"}
        elif "/revision/v9" in path:
            status, headers = 404, {"X-Error-Code": "RevisionNotFound"}
        elif "/resolve/" in path:
            name = path.partition(f"{COMMIT}/")[2]
            self.server.fetched.add(name)
            body, headers["ETag"] = files[name], hashlib.sha1(files[name]).hexdigest()
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": "lab/sums", "sha": COMMIT, "siblings": siblings}).encode()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched = set()
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def find(hub, tmp_path):
    def find(*locations, offline="0"):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": offline, "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        command = [sys.executable, "-c", FIND, *(f"hf://datasets/{location}" for location in locations)]
        done = subprocess.run(command, env=env, capture_output=True, text=True, check=True)
        return [json.loads(line) for line in done.stdout.splitlines()]

    return find


def test_a_dataset_is_named_plainly_with_its_subset_and_split(find):
    cases = {
        "lab/sums-with-card": ["main/train-0", "main/train-1"],
        "lab/sums-with-card - validation test": ["main/test-0"],
        "lab/sums-with-card hard train": ["hard/train"],
        "lab/sums main validation test": ["main/test-0"],
        "lab/sums hard train": ["hard/train"],
        "lab/sums-with-card easy train": "has the subsets main, hard",
        "lab/sums-with-card hard test": "has no split `test`",
        "lab/sums hard test": "has no files for the split `test`",
    }
    for (case, expected), found in zip(cases.items(), find(*cases), strict=True):
        if isinstance(expected, str):
            assert expected in found[1]
        else:
            assert list(found) == [f"hf://datasets/{case.split()[0]}/{name}.jsonl" for name in expected]


def test_a_plain_name_is_on_the_hub_unless_it_could_be_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    data = DataConfig(train=["lab/sums@v1.2", "data/rows", "gone/rows.jsonl", "./lab/sums"], val="lab/sums")
    assert [source.path.startswith("hf://") for source in data.train] == [True, False, False, False]
    assert [data.split_names(source)[0] for source in (data.train[0], *data.val)] == ["train", "validation"]


def test_only_the_named_files_are_fetched_and_then_work_offline(hub, find):
    train = "lab/sums/main/train-*.jsonl"
    found, *refused = find(train, "lab", "lab/sums/*.csv", "lab/other/a.csv", "lab/sums@v9/a.csv")
    assert found == {f"hf://datasets/lab/sums/{name}": FILES[name].decode() for name in sorted(hub.fetched)}
    assert hub.fetched == {"main/train-0.jsonl", "main/train-1.jsonl"}
    for (code, message), cause in zip(
        refused, ["names no dataset", "matches", "HF_TOKEN", "revision"], strict=True
    ):
        assert code == 2
        assert cause in message
    again, (code, _) = find(train, "lab/sums/main/test-0.jsonl", offline="1")
    assert (again, code) == (found, 75)
