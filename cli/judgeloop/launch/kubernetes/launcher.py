"""Checks a recipe, and creates its objects in the cluster."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import yaml
from huggingface_hub import get_token

from judgeloop.check.checks import check_recipe
from judgeloop.check.report import Report
from judgeloop.launch.kubernetes.kubectl import Kubectl, Object
from judgeloop.launch.kubernetes.objects import SHARED, RunObjects, component
from judgeloop.launch.logins import missing_logins
from judgeloop.launch.memory import requested_gibibytes
from judgeloop.launch.remote import detached, loopback_hosts
from judgeloop_common.errors import InputError, JudgeloopError
from judgeloop_common.recipe import Recipe

_PACKAGED = Path(__file__).parents[1] / "manifests"


def launch(recipe: Recipe, *, check: bool, dry_run: bool) -> None:
    kubectl = Kubectl(recipe.kubernetes.namespace)
    base = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[4] / "deploy" / "kubernetes"
    run = RunObjects(recipe, kubectl.kustomize(recipe.kubernetes.overlay or base))
    _require_logins(recipe, run)
    if check:
        run.request_memory(requested_gibibytes(recipe, _check(recipe)))
    for host in loopback_hosts(recipe):
        print(f"note: The recipe calls {host}, which in a pod is the pod itself.", file=sys.stderr)
    if dry_run:
        print(_describe(run), end="")
        return
    _submit(run, kubectl)
    print(f"Launched {run.name}.")
    for each in run.workloads:
        pods = f"{each.pods} x image judgeloop-{each.image}"
        print(f"  {each.service}{each.suffix}: {pods}, GPUs: {each.need.gpus}")
    claim = run.claim["spec"]
    print(f"  volume: {claim['resources']['requests']['storage']}, {claim['accessModes'][0]}")
    print(f"Follow it: {kubectl} logs --follow --pod-running-timeout=1h job/{run.name}-trainer")
    print(f"Stop it:   {kubectl} delete --cascade=foreground job {run.name}-trainer")


def _require_logins(recipe: Recipe, run: RunObjects) -> None:
    """Refuse a run that lacks a login, unless the cluster or the overlay could give its pods one."""
    variables = {name: value for secret in run.secrets for name, value in secret["stringData"].items()}
    for login in missing_logins(recipe, variables, "kubernetes.secret_variables"):
        if not (login.takes_cloud_identity or recipe.kubernetes.overlay):
            raise InputError(str(login))
        print(f"note: {login} Ignore this if your cluster gives its pods one.", file=sys.stderr)
    if "HF_TOKEN" not in variables and get_token():
        print(
            "note: The pods lack your `hf auth login`. For private models or data, set HF_TOKEN.",
            file=sys.stderr,
        )


def _check(recipe: Recipe) -> Report:
    fork = recipe.fork
    if (
        fork
        and not fork.run.exists()
        and any(map(fork.run.is_relative_to, recipe.kubernetes.claims.values()))
    ):
        print(f"note: Only the cluster has {fork.run}, so the trainer checks the fork.", file=sys.stderr)
        recipe = recipe.model_copy(update={"fork": None})
    try:
        with tempfile.TemporaryDirectory() as empty:
            report = check_recipe(detached(recipe, Path(empty)), runs_here=False)
    except JudgeloopError as error:
        raise type(error)(f"{error}\nIf only the cluster can reach that, launch with --no-check.") from None
    print(*report.lines(), sep="\n", file=sys.stderr)
    return report


def _describe(run: RunObjects) -> str:
    secrets = [f"# Secret {s['metadata']['name']}: {', '.join(s['stringData'])}\n" for s in run.secrets]
    return "".join(secrets) + yaml.safe_dump_all(run.objects, sort_keys=False, allow_unicode=True)


def _submit(run: RunObjects, kubectl: Kubectl) -> None:
    """Start the run, or resume one that has ended."""
    [job] = [item for item in run.objects if item["kind"] == "Job"]
    storage = [item for item in run.objects if component(item) == "storage"]
    owned = [item for item in [*run.secrets, *run.objects] if item is not job and item not in storage]
    name = job["metadata"]["name"]

    _keep_access_modes(run, kubectl)
    if earlier := kubectl.get("job", name):
        if not _has_ended(earlier):
            raise InputError(
                f"The run is in progress. `{kubectl} delete --cascade=foreground job {name}` ends it "
                "with a checkpoint. "
                "For a second run, set another run_dir."
            )
        kubectl.delete_job(name)
    kubectl.apply(storage)
    # Suspended, the Job starts no pod before the rest exists.
    created = kubectl.create([job | {"spec": job["spec"] | {"suspend": True}}])
    owner = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "name": name,
        "uid": created,
        "blockOwnerDeletion": True,
    }
    try:
        kubectl.create(
            [item | {"metadata": item["metadata"] | {"ownerReferences": [owner]}} for item in owned]
        )
        kubectl.unsuspend_job(name)
    except BaseException:
        with suppress(JudgeloopError):
            kubectl.delete_job(name)
        raise


def _keep_access_modes(run: RunObjects, kubectl: Kubectl) -> None:
    """Take over the access modes of a claim that exists, since they cannot change."""
    if existing := kubectl.get("persistentvolumeclaim", run.name):
        modes = existing["spec"]["accessModes"]
        if SHARED in run.claim["spec"]["accessModes"] and SHARED not in modes:
            raise InputError(
                f"Several pods must now mount the run's volume, but the claim {run.name} is {modes[0]}. "
                "Set another run_dir. With a `mirror`, the run resumes there."
            )
        run.claim["spec"]["accessModes"] = modes


def _has_ended(job: Object) -> bool:
    conditions = job["status"].get("conditions", [])
    ended = any(c["type"] in ("Complete", "Failed") and c["status"] == "True" for c in conditions)
    return ended or "deletionTimestamp" in job["metadata"]
