"""Checks a recipe, uploads its files to the Hub, and submits its job."""

import hashlib
import inspect
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import HfApi, JobHardwareInfo, get_token, hf_hub_url

from judgeloop.check.checks import check_recipe
from judgeloop.check.hardware import Machine, compare
from judgeloop.check.machine import vllm_launches
from judgeloop.check.mirror import describe_mirror
from judgeloop.check.report import Report, size
from judgeloop.launch.hf_jobs import bootstrap
from judgeloop.launch.hf_jobs.archive import job_bundle, write_archive
from judgeloop.launch.hf_jobs.requirements import extras, user_requirements
from judgeloop.launch.logins import missing_logins
from judgeloop.launch.own_build import wheel_name
from judgeloop.launch.remote import cuda_overrides, detached, loopback_hosts, run_name
from judgeloop.launch.variables import named_variables, needed_variables, recipe_variables
from judgeloop.needs import require_gpus
from judgeloop_common.errors import InputError, JudgeloopError, UnavailableError, summarize
from judgeloop_common.recipe import Recipe
from judgeloop_common.recipe.clusters import duration_seconds
from judgeloop_common.recipe.data import HUB_PREFIX
from judgeloop_common.recipe.secrets import secret_variables, with_variables
from judgeloop_store.mirror.mirror import Mirror

_DATASET = "judgeloop-jobs"


def launch(recipe: Recipe, *, dry_run: bool) -> None:
    if not (token := get_token()):
        raise InputError("A job needs a token that may write. Set HF_TOKEN, or run `hf auth login`.")
    if (recipe.mirror or "").startswith("file://"):
        raise InputError("A job's disk does not last. Set mirror to a remote store, or to null for the Hub.")
    if recipe.train.nodes > 1:
        raise InputError("A job is one machine. Set train.nodes to 1, and use train.ranks_per_node.")
    api, name = HfApi(), run_name(recipe)
    # A package's URL may hold a token, and pip fills in the variable that takes its place.
    requirements = with_variables({"requirements": list(map(str, user_requirements(recipe)))})["requirements"]
    with _asking_the_hub():
        owner = recipe.hf_jobs.namespace or api.whoami()["name"]
        repo = f"{owner}/{_DATASET}"
        recipe = recipe.model_copy(update={"mirror": recipe.mirror or f"{HUB_PREFIX}{repo}/runs/{name}"})
        offer = _find_flavor(api, recipe)
        _require_free_and_private(api, recipe, owner, repo)
    bundle = job_bundle(recipe, resumes=bool(recipe.fork) and _is_mirrored(recipe))
    named = named_variables("hf_jobs.secret_variables", recipe.hf_jobs.secret_variables)
    secrets = needed_variables(recipe) | recipe_variables(recipe) | secret_variables(requirements)
    secrets |= named | {"HF_TOKEN": token}
    for login in missing_logins(recipe, secrets, "hf_jobs.secret_variables"):
        raise InputError(str(login))
    with tempfile.TemporaryDirectory() as folder:
        report, archive = _check(recipe, Path(folder)), Path(folder, "job.tar.gz")
        sha256 = write_archive(archive, bundle, requirements)
        _describe_hardware(offer, recipe, report)
        report.add("Carries", f"{size(archive.stat().st_size)}, to the private dataset {repo}")
        print(*report.lines(), sep="\n", flush=True)
        place = f"launches/{name}-{sha256[:16]}.tar.gz"
        job = _job(recipe, owner, hf_hub_url(repo, place, repo_type="dataset"), sha256)
        job["command"] += cuda_overrides(recipe) if offer.accelerator else []
        if dry_run:
            job["command"][2] = f"<the text of {bootstrap.__file__}>"
            job |= {"secrets": list(secrets), "files": [wheel_name(), *bundle.files]}
            print(f"\n{yaml.safe_dump(job, sort_keys=False)}\nNothing was uploaded or submitted.")
            return
        with _asking_the_hub():
            api.create_repo(repo, repo_type="dataset", private=True, exist_ok=True)
            api.upload_file(path_or_fileobj=archive, path_in_repo=place, repo_id=repo, repo_type="dataset")
            started = api.run_job(**job, secrets=secrets)
    print(f"{'Submitted':<12}{started.url}\n{'To follow':<12}hf jobs logs --follow {owner}/{started.id}")


def _job(recipe: Recipe, owner: str, url: str, sha256: str) -> dict[str, Any]:
    """Return the arguments of `HfApi.run_job`, but for the secrets."""
    config = recipe.hf_jobs
    timeout = duration_seconds(config.timeout)
    wheel = f"./{wheel_name()}[{','.join(extras(recipe))}]"
    arguments = [url, sha256, wheel, str(timeout - config.checkpoint_margin_seconds)]
    return {
        "name": run_name(recipe),
        "namespace": owner,
        "labels": _labels(recipe),
        "image": config.image,
        "flavor": config.flavor,
        "timeout": timeout,
        "scheduling_timeout": duration_seconds(config.scheduling_timeout),
        "command": ["python3", "-c", inspect.getsource(bootstrap), *arguments],
        "env": {"PYTHONUNBUFFERED": "1"},
    }


def _labels(recipe: Recipe) -> dict[str, str]:
    return {"judgeloop-run": hashlib.sha256(str(recipe.mirror).encode()).hexdigest()[:16]}


def _require_free_and_private(api: HfApi, recipe: Recipe, owner: str, repo: str) -> None:
    for other in api.list_jobs(status=["SCHEDULING", "RUNNING"], labels=_labels(recipe), namespace=owner):
        raise InputError(f"The job {other.url} is on the run in {recipe.mirror}. Wait for it, or cancel it.")
    if api.repo_exists(repo, repo_type="dataset") and not api.dataset_info(repo).private:
        raise InputError(f"The dataset {repo} is public, and would get your files. Make it private.")


def _find_flavor(api: HfApi, recipe: Recipe) -> JobHardwareInfo:
    """Return the recipe's flavor, or raise if the run cannot start on it."""
    config, offers = recipe.hf_jobs, {offer.name: offer for offer in api.list_jobs_hardware()}
    if (offer := offers.get(config.flavor or "")) is None:
        raise InputError(f"Set hf_jobs.flavor to one of: {', '.join(offers)}.")
    if vllm_launches(recipe) and not offer.accelerator:
        raise InputError(f"vLLM needs a GPU, and {offer.name} has none. Set another hf_jobs.flavor.")
    if offer.accelerator:
        require_gpus(recipe, int(offer.accelerator.quantity), f"the flavor {offer.name}")
    return offer


def _describe_hardware(offer: JobHardwareInfo, recipe: Recipe, report: Report) -> None:
    config = recipe.hf_jobs
    most = offer.unit_cost_usd * duration_seconds(config.timeout) / 60
    price = f", which would cost {most:,.2f} USD" if offer.unit_label == "minute" else ""
    report.add("Hardware", f"{offer.name} for up to {config.timeout}{price}")
    if report.memory and (accelerator := offer.accelerator):
        count = int(accelerator.quantity)
        gpus = {str(index): _bytes(accelerator.vram) // count for index in range(count)}  # it is their total
        compare(recipe, report.memory, Machine(f"the flavor {offer.name}", gpus, _bytes(offer.ram)), report)


def _bytes(amount: str) -> int:
    """Read an amount such as `80 GB`. The Hub's GB of memory is a GiB."""
    number, unit = amount.split()
    return int(float(number) * (2**40 if unit == "TB" else 2**30))


def _is_mirrored(recipe: Recipe) -> bool:
    assert recipe.mirror
    with tempfile.TemporaryDirectory() as empty:
        return Mirror(recipe.mirror, Path(empty, "run")).preview(Path(empty)) is not None


def _check(recipe: Recipe, empty: Path) -> Report:
    """Check the run as the job will see it, which is only through its mirror."""
    assert recipe.mirror
    there = detached(recipe, empty / "run")
    # The mirror knows a carried model by its path in the job, which would read as a change.
    carried = bool(recipe.model.adapter) or Path(recipe.model.name).is_absolute()
    steps = Mirror(recipe.mirror, empty / "run").preview(empty) if carried else None
    if steps is not None:  # the job resumes, so a fork needs no parent
        there = there.model_copy(update={"fork": None})
    report = check_recipe(there.model_copy(update={"mirror": None} if carried else {}), runs_here=False)
    if carried:
        report.add("Mirror", describe_mirror(recipe.mirror, steps))
    for name, environment in recipe.environments.items():
        if environment.kind != "python":
            report.warnings.append(f"The job has no server or sandbox of this machine for `{name}`.")
    for host in loopback_hosts(recipe):
        report.warnings.append(f"The recipe calls {host}, which in the job is the job's own machine.")
    return report


@contextmanager
def _asking_the_hub() -> Iterator[None]:
    """Turn any error of the Hub's client into one that says whether to launch again or to mend something."""
    try:
        yield
    except JudgeloopError:
        raise
    except Exception as error:  # the client lets its HTTP library's own errors through
        status = getattr(getattr(error, "response", None), "status_code", None) or 503
        said = getattr(error, "server_message", None) or summarize(error)
        if status == 429 or status >= 500:
            raise UnavailableError(f"The Hub failed: {said}. Launch again later.") from None
        raise InputError(
            f"The Hub refused: {said}. Check HF_TOKEN, hf_jobs.namespace and your credit."
        ) from None
