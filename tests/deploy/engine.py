"""A private Docker engine, with stand-ins for the public images, since it can pull none.

The stand-ins carry the public images' names, so that the project's files are used unedited.
With a folder in DEPLOY_CACHE, downloads and image layers are kept there, and a second run is minutes faster.
"""

import fcntl
import json
import os
import re
import shutil
import sys
import tempfile
import tomllib
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.deploy.namespace import ROOT, TOOLS, Namespace, run
from tests.support.services import wait_for

GATEWAY = "10.200.0.1"
"""The namespace's own address, as containers see it."""

_PYTHON = f"""\
FROM debootstrap
RUN mkdir /etc/uv \\
    && printf '[global]\\nno-index=1\\ntrusted-host={GATEWAY}\\nfind-links=http://{GATEWAY}/\\n' \
>/etc/pip.conf \\
    && printf 'no-index=true\\nfind-links=["http://{GATEWAY}/"]\\n' >/etc/uv/uv.toml
ENV HF_HUB_OFFLINE=1
"""

# Tests mount the CPU build's packages at /vllm. Its own `vllm serve` does not start.
_VLLM = """\
FROM {python}
RUN printf '#!/bin/sh\\nshift\\nPYTHONPATH=/vllm exec /usr/bin/python3 -m %s --model "$@"\\n' \\
    vllm.entrypoints.launchers.api_server.entry >/usr/local/bin/vllm && chmod +x /usr/local/bin/vllm
ENTRYPOINT ["vllm", "serve"]
"""

_PROMETHEUS = """\
FROM debootstrap
COPY prometheus /usr/bin/
RUN install -d -o nobody /prometheus
USER nobody
ENTRYPOINT ["prometheus"]
CMD ["--config.file=/etc/prometheus/prometheus.yml", "--storage.tsdb.path=/prometheus"]
"""


class Engine:
    def __init__(self, network, folder, cache):
        self.network, self.folder, self.cache = network, folder, cache
        kept = {name: os.environ[name] for name in ("PATH", "HOME")}
        kept["HF_HUB_OFFLINE"] = "1"  # which Compose passes on
        self.env = kept | {"DOCKER_HOST": f"unix://{folder}/socket", "DOCKER_CONFIG": str(folder)}

    def docker(self, *arguments, **options):
        # Debian's client, which is as old as its engine.
        return self.network.run("/usr/bin/docker", *arguments, env=self.env, **options)

    def start(self):
        folder = self.folder
        (folder / "cli-plugins").mkdir()
        (folder / "cli-plugins/docker-compose").symlink_to(TOOLS / "docker-compose")
        settings = {
            "hosts": [self.env["DOCKER_HOST"]],
            "data-root": str(self.cache / "engine"),
            "exec-root": str(folder / "exec"),
            "pidfile": str(folder / "pid"),
            "deprecated-key-path": str(folder / "key.json"),
            "bip": f"{GATEWAY}/24",
            "dns": [GATEWAY],
        }
        (folder / "daemon.json").write_text(json.dumps(settings))
        # With mounts of its own, it leaves none behind.
        command = ["unshare", "--mount", "dockerd", "--config-file", folder / "daemon.json"]
        daemon = self.network.start(folder / "log", *command)
        wait_for(lambda: daemon.poll() is not None or not self.docker("info", check=False).returncode)
        assert daemon.poll() is None, (folder / "log").read_text()
        for container in self.docker("ps", "--all", "--quiet").stdout.split():  # of a run that was killed
            self.docker("rm", "--force", container)
        self.docker("volume", "prune", "--force")
        self.docker("network", "prune", "--force")

    def make_stand_ins(self):
        wheels = _download_wheels(self.cache)
        server = [sys.executable, "-m", "http.server", "--bind", GATEWAY, "--directory", wheels, 80]
        self.network.start(self.folder / "wheels.log", *server)
        if not self.docker("images", "--quiet", "debootstrap").stdout:
            with tempfile.TemporaryDirectory(dir=self.cache) as scratch:
                packages = "--include=python3,python3-venv,libnuma1"
                run("debootstrap", "--variant=minbase", packages, "bookworm", f"{scratch}/root")
                run("tar", "-C", f"{scratch}/root", "--exclude=*.deb", "-cf", f"{scratch}/tar", ".")
                path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
                self.docker("import", "--change", path, f"{scratch}/tar", "debootstrap")
        python = _named_in("docker/Dockerfile", r"ARG BASE=(\S+)")
        self.build(python, _PYTHON)
        self.docker("tag", python, _named_in("docker/compose.gpu.yaml", r"(python:[^}]+)"))
        self.build(_named_in("docker/compose.gpu.yaml", r"(vllm/[^}]+)"), _VLLM.format(python=python))
        self.build(_named_in("compose.yaml", r"(prom/\S+)"), _PROMETHEUS, Path("/usr/bin/prometheus"))

    def build(self, name, dockerfile, *files):
        with tempfile.TemporaryDirectory() as context:
            (Path(context) / "Dockerfile").write_text(dockerfile)
            for file in files:
                shutil.copy(file, context)
            self.docker("build", "--tag", name, context)

    def expose(self, url):
        """Let containers reach a server on the namespace's loopback, at the gateway's address."""
        port = urlsplit(url).port
        self.network.run("sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/route_localnet")
        match = ["-d", GATEWAY, "-p", "tcp", "--dport", port]
        self.network.run(
            "iptables", "-t", "nat", "-I", "PREROUTING", *match, "-j", "DNAT", "--to", "127.0.0.1"
        )
        return f"http://{GATEWAY}:{port}"


@contextmanager
def docker_engine():
    # A short path, for the sockets.
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Namespace() as network:
        cache = Path(os.environ.get("DEPLOY_CACHE", folder))
        cache.mkdir(parents=True, exist_ok=True)
        lock = network.enter_context((cache / "lock").open("w"))
        fcntl.flock(lock, fcntl.LOCK_EX)  # two engines cannot share their data
        engine = Engine(network, Path(folder), cache)
        engine.start()
        engine.make_stand_ins()
        yield engine


def _named_in(file, pattern):
    return re.search(pattern, (ROOT / file).read_text())[1]


def _download_wheels(cache):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    extras = project["project"]["optional-dependencies"]
    wanted = [*project["build-system"]["requires"], *project["project"]["dependencies"]]
    wanted += [*extras["azure"], *extras["data"], *extras["tracking"], "rapidfuzz"]
    wanted += [line for line in extras["train"] + extras["quantize"] if not line.startswith("judgeloop")]
    wanted.append(_named_in("docker/Dockerfile", r"(uv==\S+)"))
    folder, stamp = cache / "wheels", cache / "wheels.txt"
    listing = "\n".join([*wanted, (ROOT / "constraints.txt").read_text()])
    if not stamp.exists() or stamp.read_text() != listing:
        download = [sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--python-version=3.11"]
        run(*download, "--dest", folder, "--constraint", ROOT / "constraints.txt", *wanted)
        stamp.write_text(listing)
    return folder
