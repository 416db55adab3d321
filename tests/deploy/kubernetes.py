"""A Kubernetes API server and its controllers, without nodes: pods are admitted, and never start."""

import json
import os
import secrets
from contextlib import contextmanager

from tests.deploy.namespace import TOOLS, Namespace, run
from tests.support.services import COMMAND, wait_for

_CONTROLLERS = "job,deployment,replicaset,garbagecollector,ttl-after-finished,serviceaccount"


class Cluster:
    def __init__(self, network, folder):
        self.network, self.folder = network, folder
        self.env = {"KUBECONFIG": str(folder / "kubeconfig"), "PATH": f"{TOOLS}:{os.environ['PATH']}"}

    def kubectl(self, *arguments, **options):
        command = [TOOLS / "kubectl", f"--cache-dir={self.folder}/cache", *arguments]
        return self.network.run(*command, env=os.environ | self.env, **options)

    def judgeloop(self, *arguments, **env):
        env = os.environ | self.env | {"KUBECACHEDIR": f"{self.folder}/cache"} | env
        return self.network.run(*COMMAND, *arguments, env=env, check=False)

    def get(self, namespace, kinds, *options):
        return json.loads(self.kubectl("-n", namespace, "get", kinds, "-o=json", *options).stdout)["items"]

    def start(self):
        folder, token = self.folder, secrets.token_hex(16)
        run("openssl", "genrsa", "-out", folder / "key", "2048")
        (folder / "tokens").write_text(f"{token},admin,1,system:masters\n")
        self._start("etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync")
        self._start(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", "--service-cluster-ip-range=10.96.0.0/24"),
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
            *(f"--cert-dir={folder}", f"--token-auth-file={folder}/tokens", "--authorization-mode=RBAC"),
            *(f"--service-account-key-file={folder}/key", f"--service-account-signing-key-file={folder}/key"),
            "--service-account-issuer=https://127.0.0.1:6443",
        )
        wait_for((folder / "apiserver.crt").exists)
        server = ["--server=https://127.0.0.1:6443", f"--certificate-authority={folder}/apiserver.crt"]
        self.kubectl("config", "set-cluster", "test", *server)
        self.kubectl("config", "set-credentials", "test", f"--token={token}")
        self.kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
        self.kubectl("config", "use-context", "test")
        wait_for(lambda: not self.kubectl("get", "--raw=/readyz", check=False).returncode, timeout=300)

        self.kubectl("create", "--filename=-", input=json.dumps(_SERVICE_MONITOR))
        self.kubectl("wait", "--for=condition=established", "crd", "--all")
        options = [f"--kubeconfig={folder}/kubeconfig", "--leader-elect=false", "--secure-port=0"]
        self._start("kube-controller-manager", *options, f"--controllers={_CONTROLLERS}")

    def _start(self, program, *arguments):
        self.network.start(self.folder / f"{program}.log", TOOLS / program, *arguments)


# The Prometheus Operator is not at hand, so this declares the kind, and checks none of its fields.
_SERVICE_MONITOR = {
    "apiVersion": "apiextensions.k8s.io/v1",
    "kind": "CustomResourceDefinition",
    "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
    "spec": {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
                },
            }
        ],
    },
}


@contextmanager
def kubernetes_cluster(folder):
    with Namespace() as network:
        cluster = Cluster(network, folder)
        cluster.start()
        yield cluster
