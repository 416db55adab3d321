"""`judgeloop launch kubernetes` against a real API server, in namespaces at the restricted level."""

import base64
import json
import os
import secrets
import shutil

import pytest
import yaml

from judgeloop.launch.kubernetes.workloads import workloads
from judgeloop_common.errors import InputError
from judgeloop_common.recipe import Recipe, load_recipe
from tests.deploy.kubernetes import kubernetes_cluster
from tests.deploy.namespace import ROOT
from tests.support.runs import VOWELS, read_json, write_recipe
from tests.support.services import wait_for

ASKED = {"grader": "rubric", "criteria": [{"text": "It apologises."}]}
AZURE = {
    "AZURE_OPENAI_ENDPOINT": "http://127.0.0.1:9",
    "AZURE_OPENAI_MODEL": "my-deployment",
    "AZURE_OPENAI_API_KEY": "the-azure-key",
}
EVERYTHING = "job,deployment,pod,service,secret,configmap,networkpolicy,servicemonitor,pvc"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with kubernetes_cluster(tmp_path_factory.mktemp("cluster")) as started:
        yield started


class Space:
    """A fresh namespace."""

    def __init__(self, cluster):
        self.cluster, self.name = cluster, f"test-{secrets.token_hex(4)}"
        cluster.kubectl("create", "namespace", self.name)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("label", "namespace", self.name, *levels)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.name, *arguments, **options)

    def launch(self, recipe, *arguments, code=0, check=False, **env):
        where = [f"kubernetes.namespace={self.name}", "kubernetes.registry=localhost"]
        flag = "--check" if check else "--no-check"
        result = self.cluster.judgeloop("launch", "kubernetes", recipe, *where, *arguments, flag, **env)
        assert result.returncode == code and "Traceback" not in result.stderr, result.stderr
        assert "PodSecurity" not in result.stderr
        return result

    def get(self, kinds, component=None):
        selector = [f"--selector=app.kubernetes.io/component={component}"] if component else []
        return self.cluster.get(self.name, kinds, *selector)

    def waiting_pods(self, component=None):
        return [pod for pod in self.get("pod", component) if pod["status"]["phase"] == "Pending"]

    def variables(self, service):
        [data] = [each["data"] for each in self.get("secret") if each["metadata"]["name"].endswith(service)]
        return {name: base64.b64decode(value).decode() for name, value in data.items()}

    def end_trainer(self, code, *conditions):
        """Report what a node would."""
        [pod] = wait_for(lambda: self.waiting_pods("trainer"))
        container = {"name": "judgeloop", "state": {"terminated": {"exitCode": code}}}
        status = {
            "phase": "Failed" if code else "Succeeded",
            "containerStatuses": [container],
            "conditions": [{"type": condition, "status": "True"} for condition in conditions],
        }
        patch = f"--patch={json.dumps({'status': status})}"
        self.kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", patch)

    def job_has(self, condition):
        self.kubectl("wait", f"--for=condition={condition}", "job", "--all", "--timeout=120s")
        return self.get("job")[0]


@pytest.fixture
def space(cluster):
    return Space(cluster)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["model.device=cpu"], [("trainer", 0), ("rollout", 0), ("judge", 0)]),
        (
            ["rollout.engine=vllm", "rollout.vllm.args=[-tp, 2, --pipeline_parallel_size=3, --seed, 9]"],
            [("trainer-cuda", 1), ("rollout-vllm", 6), ("judge", 0)],
        ),
        (
            ["rollout.url=engines:7020", "judge.backend={kind: vllm, model: m}"],
            [("trainer-cuda", 1), ("judge-vllm", 1)],
        ),
        (["judge.url=judges:7010"], [("trainer-cuda", 1), ("trainer-cuda", 1)]),
        (
            ["judge.backend={kind: embedded, model: m, device: cpu}", "kubernetes.judges=[task, task]"],
            [("trainer-cuda", 1), ("trainer-cuda", 1), ("judge", 0), ("judge-embedded", 0)],
        ),
    ],
)
def test_a_recipe_decides_images_and_gpus(tmp_path, overrides, expected):
    path = write_recipe(tmp_path, "a/model", judge={"tasks": {"task": VOWELS, "asked": ASKED}})
    assert [
        (each.image, each.need.gpus) for each in workloads(load_recipe(Recipe, path, overrides))
    ] == expected


def test_a_judge_with_two_kinds_of_local_model_is_refused(tmp_path):
    tasks = {kind: ASKED | {"backend": {"kind": kind, "model": "m"}} for kind in ("vllm", "embedded")}
    path = write_recipe(tmp_path, "a/model", judge={"tasks": tasks})
    with pytest.raises(InputError, match=r"kubernetes\.judges"):
        workloads(load_recipe(Recipe, path))
    assert len(workloads(load_recipe(Recipe, path, ["kubernetes.judges=[vllm]"]))) == 4


@pytest.mark.deploy
def test_the_manifests_and_every_bundled_recipe_are_accepted(space):
    strictly = ["apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors"]
    space.kubectl(*strictly, "--kustomize", ROOT / "deploy/kubernetes")
    earlier_stages = {"adapter": f"{ROOT}/data/molforge", "sft": f"{ROOT}/recipes/abforge/runs"}
    settings = ["kubernetes.service_monitor=true", f"kubernetes.claims={json.dumps(earlier_stages)}"]
    for recipe in [ROOT / "cli/judgeloop/demo/recipe.yaml", *ROOT.glob("recipes/**/*.yaml")]:
        printed = space.launch(recipe, "--dry-run", *settings, **AZURE).stdout
        assert "kind: Job" in printed and "the-azure-key" not in printed
        space.kubectl(*strictly, "--filename=-", input=printed)
    assert space.get(EVERYTHING) == []

    as_root = printed.replace("runAsNonRoot: true", "runAsNonRoot: false")
    assert "PodSecurity" in space.kubectl(*strictly, "--filename=-", input=as_root, check=False).stderr


@pytest.mark.deploy
def test_pods_get_their_gpus_secrets_claims_and_the_overlays_settings(space, tmp_path):
    (tmp_path / "overlay").mkdir()
    pool = [{"op": "add", "path": "/spec/template/spec/nodeSelector", "value": {"pool": "h100"}}]
    overlay = {
        "resources": [os.path.relpath(ROOT / "deploy/kubernetes", tmp_path / "overlay")],
        "patches": [{"target": {"kind": "Job"}, "patch": json.dumps(pool)}],
    }
    (tmp_path / "overlay/kustomization.yaml").write_text(yaml.safe_dump(overlay))
    odd = "Tâche $(HOME) with a very long name, " * 3
    recipe = write_recipe(
        tmp_path,
        "/models/policy",
        rollout={"engine": "vllm", "vllm": {"tensor_parallel": 2}},
        judge={"tasks": {"task": ASKED, odd: VOWELS}},
        tracking={"wandb": {"project": "p"}},
        kubernetes={
            "judges": [odd],
            "overlay": "overlay",
            "claims": {"models": "/models"},
            "secret_variables": ["MINE"],
        },
    )
    env = AZURE | {"WANDB_API_KEY": "w", "MINE": "m", "OPENAI_API_KEY": "unused"}
    space.launch(recipe, f"run_dir={'Long_Name ' * 9}", "kubernetes.service_monitor=true", **env)

    wait_for(lambda: len(space.waiting_pods()) == 4)
    pods = {" ".join(pod["spec"]["containers"][0]["args"][1::2]): pod["spec"] for pod in space.get("pod")}
    pods = {name.removesuffix(" model.device=cuda"): pod for name, pod in pods.items()}
    gpus = {
        name: pod["containers"][0]["resources"]["requests"].get("nvidia.com/gpu")
        for name, pod in pods.items()
    }
    escaped = odd.replace("$", "$$")
    assert gpus == {
        "trainer": "1",
        "rollout": "2",
        "judge --task=task": None,
        f"judge --task={escaped}": None,
    }
    assert [name for name, pod in pods.items() if "nodeSelector" in pod] == ["trainer"]
    assert {"claimName": "models", "readOnly": True} in [
        volume.get("persistentVolumeClaim") for volume in pods["rollout"]["volumes"]
    ]
    assert len(space.get("pod", "judge")) == 2 and len(space.get("servicemonitor")) == 1

    given = {service: space.variables(service) for service in ("judge", "rollout", "trainer")}
    assert len({each["JUDGELOOP_TOKEN"] for each in given.values()}) == 1
    own = {service: each.keys() - given["rollout"].keys() for service, each in given.items()}
    assert own == {"judge": AZURE.keys(), "rollout": set(), "trainer": {"WANDB_API_KEY"}}
    assert "MINE" in given["rollout"] and not given["rollout"].keys() & {"OPENAI_API_KEY", *AZURE}
    assert "the-azure-key" not in json.dumps(space.get(EVERYTHING))

    space.kubectl("scale", "deployment", "--selector=app.kubernetes.io/component=rollout", "--replicas=3")
    space.kubectl("scale", "deployment", "--selector=app.kubernetes.io/component=storage", "--replicas=1")
    wait_for(lambda: len(space.waiting_pods()) == 7)
    assert len(space.get("pod", "judge")) == 2


@pytest.mark.deploy
def test_a_learner_on_several_nodes_gets_pods_like_the_trainers_and_a_shared_volume(space, tmp_path):
    patch = [
        {"op": "add", "path": "/spec/template/spec/nodeSelector", "value": {"pool": "h100"}},
        {"op": "add", "path": "/spec/template/spec/containers/0/resources/requests/cpu", "value": "31500m"},
    ]
    overlay = {
        "resources": [os.path.relpath(ROOT / "deploy/kubernetes", tmp_path)],
        "patches": [{"target": {"kind": "Job"}, "patch": json.dumps(patch)}],
    }
    (tmp_path / "kustomization.yaml").write_text(yaml.safe_dump(overlay))
    rollout = {"engine": "vllm", "replicas": 2, "vllm": {"tensor_parallel": 4}}
    recipe = write_recipe(tmp_path, "a/model", rollout=rollout, kubernetes={"overlay": "."})
    large = ["train.nodes=3", "train.ranks_per_node=8", "model.tuning=full"]
    assert "ReadWriteMany" in space.launch(recipe, *large).stdout
    wait_for(lambda: len(space.waiting_pods()) == 6)

    def described(pod):
        [container] = pod["spec"]["containers"]
        [runs] = [mount for mount in container["volumeMounts"] if mount["mountPath"] == "/runs"]
        gpus, threads = container["resources"]["limits"]["nvidia.com/gpu"], container["env"][0]["value"]
        return container["args"][1], gpus, threads, runs.get("readOnly"), "nodeSelector" in pod["spec"]

    pods = {role: space.get("pod", role) for role in ("trainer", "learner", "rollout")}
    assert [described(pod) for some in pods.values() for pod in some] == [
        ("trainer", "8", "4", None, True),
        *[("learner", "8", "4", None, True)] * 2,
        *[("rollout", "4", "1", True, False)] * 2,
    ]
    assert pods["learner"][0]["spec"]["terminationGracePeriodSeconds"] == 600
    assert space.variables("learner")["JUDGELOOP_TOKEN"] == space.variables("trainer")["JUDGELOOP_TOKEN"]
    assert len(space.get("networkpolicy", "learner")) == 1

    space.end_trainer(0)
    space.job_has("complete")
    space.launch(recipe)
    assert (space.get(EVERYTHING, "learner"), len(space.get("secret"))) == ([], 3)
    assert space.get("pvc")[0]["spec"]["accessModes"] == ["ReadWriteMany"]
    space.launch(recipe, "run_dir=small")
    assert "is ReadWriteOnce" in space.launch(recipe, "run_dir=small", *large, code=2).stderr


@pytest.mark.deploy
def test_a_supervised_run_is_one_pod_with_the_estimated_memory_and_its_logins(space, tiny_model, tmp_path):
    claims = {"model": str(tiny_model)}
    recipe = write_recipe(
        tmp_path, tiny_model, val_rows=0, algorithm={"preset": "sft"}, kubernetes={"claims": claims}
    )
    rows = [json.dumps({"prompt": f"Question {n}", "completion": "Yes."}) + "\n" for n in range(16)]
    (tmp_path / "train.jsonl").write_text("".join(rows))
    refused = space.launch(recipe, "tracking.wandb.project=p", code=2, WANDB_API_KEY="", WANDB_MODE="")
    assert "no login for Weights & Biases" in refused.stderr

    assert "about 6.0 GiB for the trainer" in space.launch(recipe, check=True).stderr
    [pod] = wait_for(space.waiting_pods)
    [container] = pod["spec"]["containers"]
    assert (container["resources"]["requests"]["memory"], container["args"][-1]) == (
        "8Gi",
        "model.device=cuda",
    )
    assert len(space.get("secret")) == len(space.get("deployment")) == 1


@pytest.mark.deploy
def test_the_job_retries_what_a_restart_can_cure_and_takes_the_services_with_it(space, tmp_path):
    recipe = write_recipe(tmp_path, "a/model")
    space.launch(recipe)
    [claim] = space.get("pvc")
    assert "in progress" in space.launch(recipe, code=2).stderr

    space.end_trainer(75, "DisruptionTarget")
    space.end_trainer(75)
    space.end_trainer(2)
    assert space.job_has("failed")["status"]["failed"] == 2, "the eviction does not count"
    assert space.waiting_pods("trainer") == []

    space.launch(recipe, "train.steps=99")
    assert "steps: 99" in space.get("configmap")[0]["data"]["recipe.yaml"]
    space.end_trainer(0)
    job = space.job_has("complete")
    assert job["spec"]["ttlSecondsAfterFinished"] > 0
    space.kubectl("patch", "job", job["metadata"]["name"], '--patch={"spec": {"ttlSecondsAfterFinished": 1}}')
    wait_for(lambda: len(space.get(EVERYTHING)) == 2)
    reader, kept = space.get(EVERYTHING)
    assert reader["spec"]["replicas"] == 0 and kept["metadata"]["uid"] == claim["metadata"]["uid"]


@pytest.mark.deploy
def test_bad_input_is_refused_and_starts_nothing(space, tmp_path):
    recipe = write_recipe(tmp_path, "a/model")
    (tmp_path / "large.jsonl").write_text("x" * 2**20)
    (tmp_path / "kustomization.yaml").write_text("configMapGenerator: [{name: unrelated}]")
    for override, message in {
        "kubernetes.registry=null": "Set kubernetes.registry",
        f"data.val={tmp_path}/large.jsonl": "large.jsonl. Put data",
        "kubernetes.secret_variables=[NOT_SET]": "Variable 1 of kubernetes.secret_variables is not set",
        "kubernetes.judges=[nope]": "no task `nope`",
        "kubernetes.namespace=nowhere": '"nowhere" not found',
        f"kubernetes.overlay={tmp_path}": "must build on deploy/kubernetes",
        "judge.tls={cert: c, key: k}": "judge.tls cannot be used",
    }.items():
        assert message in space.launch(recipe, override, code=2).stderr
    assert "There is no data file" in space.launch(recipe, "data.train=gone.jsonl", check=True, code=2).stderr
    (tmp_path / "nsenter").symlink_to(shutil.which("nsenter"))
    assert "no program `kubectl`" in space.launch(recipe, code=2, PATH=str(tmp_path)).stderr
    elsewhere = space.cluster.folder / "closed-port"
    elsewhere.write_text((space.cluster.folder / "kubeconfig").read_text().replace(":6443", ":9"))
    assert "refused" in space.launch(recipe, code=75, KUBECONFIG=str(elsewhere)).stderr
    assert space.get(EVERYTHING) == []

    [taken] = [
        each
        for each in yaml.safe_load_all(space.launch(recipe, "--dry-run").stdout)
        if each["kind"] == "ConfigMap"
    ]
    space.kubectl("create", "configmap", taken["metadata"]["name"])
    assert "already exists" in space.launch(recipe, code=2).stderr
    assert {each["kind"] for each in space.get(EVERYTHING)} == {
        "ConfigMap",
        "Deployment",
        "PersistentVolumeClaim",
    }
    assert len(space.get("deployment")) == 1


def start_in_docker(pod, space, engine, files):
    """What a node would do with this pod, as far as Docker can. Returns the container's name."""
    spec, service = pod["spec"], pod["metadata"]["labels"]["app.kubernetes.io/component"]
    [container] = spec["containers"]
    options = [f"--user={spec['securityContext']['runAsUser']}", "--read-only", "--cap-drop=ALL"]
    options += [f"--network-alias={each['metadata']['name']}" for each in space.get("service", service)]
    options += [f"--env={key}={value}" for key, value in space.variables(service).items()]
    volumes = {volume["name"]: volume for volume in spec["volumes"]}
    for mount in container["volumeMounts"]:
        volume, target = volumes[mount["name"]], mount["mountPath"]
        if "emptyDir" in volume:
            options.append(f"--tmpfs={target}:exec,uid=10001")
        elif "configMap" in volume:
            options.append(f"--volume={files / mount['subPath']}:{target}:ro")
        else:
            claim = volume["persistentVolumeClaim"]
            options.append(
                f"--volume={files / claim['claimName']}:{target}:{'ro' if claim.get('readOnly') else 'rw'}"
            )
    options += ["--env=OMP_NUM_THREADS=1", f"--workdir={container['workingDir']}", f"--network={space.name}"]
    started = engine.docker("run", "--detach", *options, container["image"], *container["args"])
    return started.stdout.strip()


@pytest.mark.deploy
@pytest.mark.parametrize(("nodes", "tuning"), [(1, "lora"), (2, "full")])
def test_the_admitted_pods_train_and_resume_when_docker_runs_them(
    space, compose, engine, folder, nodes, tuning
):
    mine = folder / "mine"  # no container sees this
    mine.mkdir()
    (mine / "grader.py").write_text(
        "from words import LIKED\n\ndef score(response):\n    return response.count(LIKED)"
    )
    (mine / "words.py").write_text("LIKED = 'w'")
    recipe = write_recipe(
        mine,
        folder / "model",
        judge={"tasks": {"task": {"grader": "python", "file": "grader.py", "function": "score"}}},
        kubernetes={"claims": {"model": "../model"}},
        model={"tuning": tuning},
        train={"nodes": nodes},
    )
    compose.configure(JUDGELOOP_JUDGE_IMAGE="judge")
    compose("build")
    engine.docker("network", "create", space.name)
    for steps in (2, 4):
        space.launch(recipe, "model.device=cpu", f"train.steps={steps}", check=steps == 2)
        name = space.get("pvc")[0]["metadata"]["name"]
        (folder / name).mkdir(exist_ok=True)
        os.chown(folder / name, 10001, 10001)
        [project] = space.get("configmap")
        (folder / "recipe.yaml").write_text(project["data"]["recipe.yaml"])
        for key, value in project["binaryData"].items():
            (folder / key).write_bytes(base64.b64decode(value))
        wait_for(lambda: len(space.waiting_pods()) == 2 + nodes)
        pods = [
            pod for role in ("trainer", "learner", "judge", "rollout") for pod in space.waiting_pods(role)
        ]
        containers = [start_in_docker(pod, space, engine, folder) for pod in pods]
        code = int(engine.docker("wait", containers[0]).stdout)
        logs = [engine.docker("logs", container).stderr for container in containers]
        engine.docker("rm", "--force", *containers)
        assert code == 0, logs
        space.end_trainer(code)
        space.job_has("complete")

    run = folder / name / "run"
    assert [start["from_step"] for start in read_json(run / "manifest.json")["starts"]] == [0, 2]
    assert read_json(run / "summary.json")["status"] == "finished" and (run / "report.html").exists()
