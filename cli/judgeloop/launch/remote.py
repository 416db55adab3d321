"""What every launcher makes of a recipe that runs on another machine."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.backends import BackendConfig, EmbeddedBackend, OpenAIBackend
from judgeloop_common.recipe.graders import CallSettings, GraderConfig
from judgeloop_common.recipe.tasks import RewardModelTask, WeightedTask
from judgeloop_common.service.auth import is_loopback
from judgeloop_judge.api import endpoint_url, endpoints


def run_name(recipe: Recipe) -> str:
    """Name the run's jobs and folders. A hash keeps apart recipes of the same name in two folders."""
    words = re.sub(r"[^A-Za-z0-9]+", "-", recipe.run_dir.name).strip("-")[:40] or "run"
    return f"{words}-{hashlib.sha256(bytes(recipe.run_dir)).hexdigest()[:6]}"


def cuda_overrides(recipe: Recipe) -> list[str]:
    """Pin the device in a job that pays for a GPU, since `auto` quietly uses the CPU if CUDA is broken."""
    overrides = ["model.device=cuda"] if recipe.model.device == "auto" else []
    if _is_on_auto(recipe.judge.backend):
        overrides.append("judge.backend.device=cuda")
    if tasks := _graders_on_cuda(recipe.judge.tasks):
        overrides.append(f"judge.tasks={json.dumps(tasks, ensure_ascii=False)}")  # a name may have a dot
    return overrides


def _graders_on_cuda(graders: Mapping[str, GraderConfig]) -> dict[str, Any]:
    """Return the changes that pin each grader's own model, by the grader's name."""
    changes = {}
    for name, grader in graders.items():
        own: dict[str, Any] = {}
        if isinstance(grader, RewardModelTask) and grader.device == "auto":
            own["device"] = "cuda"
        if isinstance(grader, CallSettings) and _is_on_auto(grader.backend):
            own["backend"] = {"device": "cuda"}
        if isinstance(grader, WeightedTask) and (parts := _graders_on_cuda(grader.parts)):
            own["parts"] = parts
        if own:
            changes[name] = own
    return changes


def _is_on_auto(backend: BackendConfig | None) -> bool:
    return isinstance(backend, EmbeddedBackend) and backend.device == "auto"


def detached(recipe: Recipe, run_dir: Path) -> Recipe:
    """Return the recipe to check here, for a run that gets a folder and a token of its own elsewhere."""
    listeners = {name: getattr(recipe, name) for name in ("judge", "rollout", "trainer")}
    closed = {name: each.model_copy(update={"host": "127.0.0.1"}) for name, each in listeners.items()}
    return recipe.model_copy(update={"run_dir": run_dir, **closed})


def loopback_hosts(recipe: Recipe) -> list[str]:
    """List the loopback hosts that the recipe calls, which in a job are not this machine."""
    backends = recipe.judge.backends if recipe.starts_judge else []
    urls = [endpoint_url(e) for b in backends if isinstance(b, OpenAIBackend) for e in endpoints(b)]
    urls += [*recipe.judge_addresses, *recipe.rollout_addresses, recipe.rollout.vllm.url]
    hosts = {urlsplit(url if "://" in url else f"//{url}").hostname or "" for url in urls if url}
    return sorted(filter(is_loopback, hosts))
