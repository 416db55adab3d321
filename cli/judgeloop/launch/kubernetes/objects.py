"""Fills the manifests of deploy/kubernetes from a recipe."""

import base64
import copy
import math

import yaml

from judgeloop.launch.kubernetes import project
from judgeloop.launch.kubernetes.kubectl import Object
from judgeloop.launch.kubernetes.workloads import ServicePods, workloads
from judgeloop.launch.remote import cuda_overrides, run_name
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe

SHARED = "ReadWriteMany"
_PLACEHOLDER = "judgeloop-run"
_COMPONENT, _INSTANCE = "app.kubernetes.io/component", "app.kubernetes.io/instance"
_SERVICES = ("judge", "rollout", "trainer", "learner")
_MANIFESTS_MEMORY = {"judge": "2Gi", "rollout": "4Gi", "trainer": "4Gi"}


def component(item: Object) -> str | None:
    found: str | None = item["metadata"].get("labels", {}).get(_COMPONENT)
    return found


class RunObjects:
    """The Kubernetes objects of one run. `objects` may be shown, and `secrets` may not."""

    def __init__(self, recipe: Recipe, manifests: str) -> None:
        self._config = config = recipe.kubernetes
        if not config.registry:
            raise InputError(
                "Set kubernetes.registry to where you pushed the images; see docs/kubernetes.md."
            )
        words, _, digest = run_name(recipe).lower().rpartition("-")
        self.name = f"judgeloop-{words[:20].rstrip('-')}-{digest}"  # with a suffix it may have 63 characters
        self.workloads = workloads(recipe)
        services = {workload.service for workload in self.workloads}
        unwanted = {*_SERVICES, *([] if config.service_monitor else ["monitoring"])} - services
        base = yaml.safe_load_all(manifests.replace(_PLACEHOLDER, self.name))
        self.objects: list[Object] = [item for item in base if component(item) not in unwanted]

        hosts = {service: f"{self.name}-{service}" for service in services - {"learner"}}
        self._files = project.project_files(recipe, hosts)
        self._on_cuda = cuda_overrides(recipe)
        self._trainers_claims = project.trainers_claims(recipe)
        self._keys = {path: f"file-{number}" for number, path in enumerate(self._files) if number}
        templates = {service: self._take(service) for service in hosts}
        templates["learner"] = self._learners(templates["trainer"])
        sends_weights = recipe.model.tuning == "full" and "rollout" in services
        if sends_weights:
            _mount_claim(templates["rollout"], "runs", self.name, "/runs")
        self.claim = self._find(self.name, "PersistentVolumeClaim")
        if sends_weights or "learner" in services:
            self.claim["spec"]["accessModes"] = [SHARED]
        reader = self._take("files")
        _container(reader)["image"] = self._image(self.workloads[0])
        filled = [self._fill(copy.deepcopy(templates[each.service]), each) for each in self.workloads]
        self._filled = list(zip(self.workloads, filled, strict=True))
        self.objects = [self._config_map(), *self.objects, reader, *reversed(filled)]
        self.secrets = [
            self._new("Secret", f"-{service}") | {"stringData": values}
            for service, values in project.variables(recipe).items()
            if service in services
        ]

    def request_memory(self, gibibytes: dict[str, int]) -> None:
        """Give each pod that runs a model its service's estimate, unless the overlay has set its memory."""
        for workload, item in self._filled:
            service = "trainer" if workload.service == "learner" else workload.service
            resources = _container(item)["resources"]
            is_untouched = resources.get("requests", {}).get("memory") == _MANIFESTS_MEMORY[service]
            has_limit = "memory" in resources.get("limits", {})
            if workload.need.processes and service in gibibytes and is_untouched and not has_limit:
                resources["requests"]["memory"] = f"{gibibytes[service]}Gi"

    def _take(self, suffix: str) -> Object:
        """Remove a Deployment or Job from `objects`, and return it to be used as a template."""
        item = self._find(f"{self.name}-{suffix}", "Deployment", "Job")
        self.objects.remove(item)
        return item

    def _find(self, name: str, *kinds: str) -> Object:
        for item in self.objects:
            if item["kind"] in kinds and item["metadata"]["name"] == name:
                return item
        raise InputError(
            f"{self._config.overlay} has no {name.replace(self.name, _PLACEHOLDER)}. "
            "An overlay must build on deploy/kubernetes, and keep its names."
        )

    def _learners(self, trainer: Object) -> Object:
        """Make the learner's other nodes from the trainer's pod, so that an overlay's changes reach them."""
        pod = copy.deepcopy(trainer["spec"]["template"])
        labels = pod["metadata"]["labels"] = pod["metadata"]["labels"] | {_COMPONENT: "learner"}
        pod["spec"]["restartPolicy"] = "Always"
        deployment = {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": f"{self.name}-learner", "labels": dict(labels)},
            "spec": {"replicas": 1, "selector": {"matchLabels": dict(labels)}, "template": pod},
        }
        container = _container(deployment)
        container["args"] = ["learner" if word == "trainer" else word for word in container["args"]]
        container["envFrom"][0] = {"secretRef": {"name": f"{self.name}-learner"}}
        for key in ("ports", "startupProbe", "readinessProbe", "livenessProbe"):  # it serves nothing
            container.pop(key, None)
        return deployment

    def _fill(self, item: Object, workload: ServicePods) -> Object:
        """Give a template its image, arguments, replicas, GPUs and mounts."""
        pod, container = item["spec"]["template"], _container(item)
        container["image"] = self._image(workload)
        arguments = [f"--task={task}" for task in workload.tasks]
        arguments += self._on_cuda if workload.need.gpus else []
        # Kubernetes would expand a $(NAME) in a task's name.
        container["args"] += [argument.replace("$", "$$") for argument in arguments]
        if workload.pods > 1:
            item["spec"]["replicas"] = workload.pods
        if gpus := workload.need.gpus:
            container["resources"].setdefault("limits", {}).setdefault("nvidia.com/gpu", gpus)
        if workload.need.processes > 1:
            _share_cores(container, workload.need.processes)
        if workload.service == "judge":  # so that no judge's selector matches another's pods
            item["metadata"]["name"] += workload.suffix
            for labels in (item["spec"]["selector"]["matchLabels"], pod["metadata"]["labels"]):
                labels["judgeloop/judge"] = f"judge{workload.suffix}"
        # One by one, because a whole ConfigMap is mounted through links that differ from pod to pod.
        for path, key in self._keys.items():
            mount = {"name": "project", "mountPath": f"/project/{path}", "subPath": key, "readOnly": True}
            container["volumeMounts"].append(mount)
        for number, (claim, folder) in enumerate(self._config.claims.items(), 1):
            if workload.service == "trainer" or claim not in self._trainers_claims:
                _mount_claim(item, f"claim-{number}", claim, str(folder))
        return item

    def _image(self, workload: ServicePods) -> str:
        return f"{self._config.registry}/judgeloop-{workload.image}:{self._config.tag}"

    def _config_map(self) -> Object:
        carried = {key: base64.b64encode(self._files[path]).decode() for path, key in self._keys.items()}
        recipe = {"recipe.yaml": self._files["recipe.yaml"].decode()}
        return self._new("ConfigMap") | {"data": recipe, "binaryData": carried}

    def _new(self, kind: str, suffix: str = "") -> Object:
        metadata = {"name": self.name + suffix, "labels": {_INSTANCE: self.name}}
        return {"apiVersion": "v1", "kind": kind, "metadata": metadata, "immutable": True}


def _mount_claim(item: Object, name: str, claim: str, folder: str) -> None:
    source = {"claimName": claim, "readOnly": True}
    item["spec"]["template"]["spec"]["volumes"].append({"name": name, "persistentVolumeClaim": source})
    _container(item)["volumeMounts"].append({"name": name, "mountPath": folder, "readOnly": True})


def _share_cores(container: Object, processes: int) -> None:
    """The manifests give a process a thread for each core that its pod asks for. Several must share those."""
    requests = container["resources"].setdefault("requests", {})
    asked = str(requests.get("cpu", 0))
    cores = math.ceil(float(asked.removesuffix("m")) / (1000 if asked.endswith("m") else 1))
    if cores < processes:
        requests["cpu"] = str(processes)
    for variable in container["env"]:
        if variable["name"] == "OMP_NUM_THREADS" and variable.pop("valueFrom", None):
            variable["value"] = str(max(cores // processes, 1))


def _container(item: Object) -> Object:
    """Find judgeloop's own container in a pod, to which an overlay may have added others."""
    containers: list[Object] = item["spec"]["template"]["spec"]["containers"]
    return next(each for each in containers if each["name"] == "judgeloop")
