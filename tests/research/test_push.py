"""`merge --push`, with the real Hub client against a Hub on loopback."""

import json
from pathlib import Path

import pytest
from huggingface_hub import ModelCard

from judgeloop.hub_model import model_card
from judgeloop_common.errors import InputError, UnavailableError
from judgeloop_store.run.saved import find_saved
from tests.deploy.hub import READ_TOKEN, Hub, Refusal, Repo, _Handler
from tests.support.models import save_random_adapter

_REPO = r"(?P<repo>[^/]+/[^/]+)"


class ModelHandler(_Handler):
    routes = (
        ("POST", r"/api/validate-yaml", "validate"),
        ("POST", rf"/api/models/{_REPO}/preupload/main", "preupload"),
        ("POST", rf"/api/models/{_REPO}/commit/main", "commit"),
        ("POST", rf"/{_REPO}\.git/info/lfs/objects/batch", "lfs_batch"),
        *_Handler.routes,
    )

    def validate(self):
        return {"errors": [], "warnings": []}

    def create(self):
        asked = json.loads(self.body)
        self.require_writer(asked["organization"])
        name = f"{asked['organization']}/{asked['name']}"
        if name in self.server.repos:
            raise Refusal(409, "You already created this model repo")
        self.server.repos[name] = Repo(asked.get("visibility") == "private", [{".gitattributes": b""}])
        return {"url": f"{self.server.url}/{name}"}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with Hub() as hub:
        hub.RequestHandlerClass = ModelHandler
        hub.capture(monkeypatch, tmp_path / "hf")
        yield hub


@pytest.fixture
def merge(cli, hub, tiny_model, tmp_path):
    adapter = save_random_adapter(tiny_model, tmp_path / "adapter")
    return lambda *options: cli("merge", adapter, "--out", "merged", "--push", "ada/tuned", *options)


def test_a_new_repository_is_private_and_has_the_model_and_no_local_path(hub, merge, tiny_model):
    assert "ada/tuned, which is private" in merge()
    repo = hub.repos["ada/tuned"]
    written = {file.name: file.read_bytes() for file in Path("merged").iterdir()}
    assert repo.private and repo.files == written | {".gitattributes": b""} and "model.safetensors" in written
    assert ModelCard(written["README.md"].decode()).data.tags == ["judgeloop"]
    assert not [name for name, content in written.items() if bytes(tiny_model.parent) in content]


def test_a_public_or_used_repository_is_written_only_when_asked(hub, merge):
    old = {
        "model-00001-of-00002.safetensors": b"old",
        "model.safetensors.index.json": b"{}",
        "LICENSE": b"MIT",
    }
    hub.repos["ada/tuned"] = repo = Repo(False, [old])
    for options, problem in {
        (): "is public",
        ("--replace",): "is public",
        ("--public",): "has files",
    }.items():
        with pytest.raises(InputError, match=problem):
            merge(*options)
    assert len(repo.commits) == 1 and not Path("merged").exists()
    assert "which is public" in merge("--public", "--replace")
    assert old.keys() & repo.files.keys() == {"LICENSE"}


def test_a_weak_token_is_found_first_and_a_failed_upload_keeps_the_model(hub, merge, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="your token may write"):
        patch.setenv("HF_TOKEN", READ_TOKEN)
        merge()
    assert not Path("merged").exists()
    hub.refuse = lambda method, path: 400 if "/commit/" in path else None
    with pytest.raises(UnavailableError, match="hf upload ada/tuned merged"):
        merge()
    assert Path("merged/model.safetensors").is_file()


def test_the_card_of_a_run_has_its_base_and_its_validation(write, tiny_model, tmp_path):
    save_random_adapter(tiny_model, tmp_path / "run/adapter")
    write("run/recipe.yaml", {"algorithm": {"preset": "dapo"}, "data": {"system_prompt": "Confidential"}})
    write("run/manifest.json", [{"format_version": 1}])
    write("run/summary.json", [{"format_version": 1, "step": 8}])
    write("run/validation.jsonl", [{"step": s, "reward_mean": s / 10, "samples": 1} for s in (0, 4, 8)])
    card = ModelCard(model_card("ada/tuned", "lab/base", find_saved(Path("run"), None)))
    assert card.data.base_model == "lab/base" and "Confidential" not in card.text
    assert (
        "| `algorithm.preset` | dapo |" in card.text
        and "| Validation reward at step 8 | 0.800 |" in card.text
    )
