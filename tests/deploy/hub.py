"""The Hugging Face Hub on loopback: repositories, commits, LFS and Jobs, as huggingface_hub speaks them."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

USER, TOKEN, READ_TOKEN = "ada", "hf_may_write_0123456789", "hf_may_read_0123456789"
FLAVORS = {"cpu-basic": 0, "cpu-upgrade": 0, "l40sx1": 1, "a100-large": 1, "a100x4": 4}
_LFS_SUFFIXES, _LFS_BYTES = (".safetensors", ".parquet", ".tar", ".gz", ".whl"), 10_000_000
_REPO = r"(?P<repo>[^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool = True
    commits: list = field(default_factory=lambda: [{}])
    """The whole tree after each commit."""

    files = property(lambda self: self.commits[-1])
    head = property(lambda self: f"{len(self.commits):040x}")

    def at(self, revision):
        return self.files if revision == "main" else self.commits[int(revision, 16) - 1]


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.status, self.message, self.code = status, message, code


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.jobs, self.requests = {}, {}, [], []
        self.buckets = {}
        """Whether each is private. They are always empty."""
        self.refuse = lambda method, path: None
        """May return the status with which a request fails."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def env(self, home):
        """What points another process here. Xet is the transfer that this stand-in lacks."""
        fixed = {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_PROXY": "127.0.0.1"}
        return fixed | {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home)}

    def add_model(self, name, folder):
        self.repos[name] = Repo(False, [{file.name: file.read_bytes() for file in folder.iterdir()}])

    def capture(self, monkeypatch, home):
        """Point this process here. The client read its variables when it was imported."""
        from huggingface_hub import constants

        for name, value in self.env(home).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", self.url)
        template = self.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(home / "token"))


class _Handler(BaseHTTPRequestHandler):
    routes = (
        ("GET", r"/api/whoami-v2", "whoami"),
        ("POST", r"/api/repos/create", "create"),
        ("GET", rf"/api/datasets/{_REPO}/auth-check/write", "may_write"),
        ("GET", rf"/api/datasets/{_REPO}(?:/revision/[^/]+)?", "info"),
        ("POST", rf"/api/datasets/{_REPO}/preupload/main", "preupload"),
        ("POST", rf"/api/datasets/{_REPO}/commit/main", "commit"),
        ("POST", rf"/datasets/{_REPO}\.git/info/lfs/objects/batch", "lfs_batch"),
        ("PUT", r"/lfs/(?P<oid>\w+)", "lfs_put"),
        ("GET", rf"/datasets/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", "resolve"),
        ("GET", rf"/api/models/{_REPO}(?:/revision/[^/]+)?", "info"),
        ("GET", rf"/api/models/{_REPO}/tree/[^/]+(?P<folder>/.+)?", "tree"),
        ("GET", rf"/{_REPO}/resolve/(?P<revision>[^/]+)/(?P<name>.+)", "resolve"),
        ("GET", rf"/api/buckets/{_REPO}", "bucket_info"),
        ("GET", r"/api/jobs/hardware", "hardware"),
        ("GET", r"/api/jobs/(?P<owner>[^/]+)", "list_jobs"),
        ("POST", r"/api/jobs/(?P<owner>[^/]+)", "run_job"),
    )

    def serve(self):
        hub, path, method = self.server, unquote(urlsplit(self.path).path), self.command
        self.body, self.extra = self.rfile.read(int(self.headers.get("Content-Length", 0))), {}
        self.token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        hub.requests.append((method, path))
        try:
            if status := hub.refuse(method, path):
                raise Refusal(status, "Refused by the test")
            if self.token not in ("", TOKEN, READ_TOKEN):
                raise Refusal(401, "Invalid credentials in Authorization header")
            for verb, pattern, name in self.routes:
                if verb == method.replace("HEAD", "GET") and (found := re.fullmatch(pattern, path)):
                    status, reply = 200, getattr(self, name)(**found.groupdict())
                    break
            else:
                raise Refusal(404, "No such route")
        except Refusal as refusal:
            status, reply = refusal.status, {"error": refusal.message, "url": f"{hub.url}/datasets/a/b"}
            self.extra = {"X-Error-Message": refusal.message, "X-Error-Code": refusal.code or ""}
        body = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in (self.extra | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        if method != "HEAD":
            self.wfile.write(body)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass

    def find(self, repo, write=False):
        found = self.server.repos.get(repo)
        if not found or (found.private and not self.token):
            raise Refusal(404 if self.token else 401, "Repository not found", "RepoNotFound")
        if write:
            self.require_writer(repo.partition("/")[0])
        return found

    def require_writer(self, owner):
        if self.token != TOKEN or owner not in (USER, "me", "lab"):
            raise Refusal(403 if self.token else 401, f"You have no write access under {owner}")

    def whoami(self):
        if not self.token:
            raise Refusal(401, "Invalid username or password.")
        role = "write" if self.token == TOKEN else "read"
        return {"name": USER, "orgs": [{"name": "lab"}], "auth": {"accessToken": {"role": role}}}

    def create(self):
        asked = json.loads(self.body)
        self.require_writer(asked["organization"])
        name = f"{asked['organization']}/{asked['name']}"
        if name in self.server.repos:
            raise Refusal(409, "You already created this dataset repo")
        assert asked["type"] == "dataset"
        self.server.repos[name] = Repo(private=asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/datasets/{name}"}

    def may_write(self, repo):
        self.find(repo, write=True)

    def info(self, repo):
        found = self.find(repo)
        return {"id": repo, "sha": found.head, "private": found.private}

    def bucket_info(self, repo):
        if repo not in self.server.buckets:
            raise Refusal(404, "Bucket not found", "RepoNotFound")
        empty = {"createdAt": "2026-01-01T00:00:00.000Z", "size": 0, "totalFiles": 0}
        return empty | {"id": repo, "private": self.server.buckets[repo]}

    def tree(self, repo, folder):
        if folder:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in self.find(repo).files.items()
        ]

    def preupload(self, repo):
        self.find(repo, write=True)

        def mode(file):
            return "lfs" if file["path"].endswith(_LFS_SUFFIXES) or file["size"] > _LFS_BYTES else "regular"

        files = json.loads(self.body)["files"]
        return {"files": [{"path": f["path"], "uploadMode": mode(f), "shouldIgnore": False} for f in files]}

    def lfs_batch(self, repo):
        self.find(repo, write=True)
        objects = json.loads(self.body)["objects"]
        for blob in objects:
            if blob["oid"] not in self.server.blobs:
                blob["actions"] = {"upload": {"href": f"{self.server.url}/lfs/{blob['oid']}"}}
        return {"transfer": "basic", "objects": objects}

    def lfs_put(self, oid):
        if hashlib.sha256(self.body).hexdigest() != oid:
            raise Refusal(400, "The upload does not match its checksum")
        self.server.blobs[oid] = self.body

    def commit(self, repo):
        found = self.find(repo, write=True)
        tree = dict(found.files)
        for key, value in ((item["key"], item["value"]) for item in map(json.loads, self.body.splitlines())):
            if key == "file":
                tree[value["path"]] = base64.b64decode(value["content"])
            elif key == "lfsFile":
                tree[value["path"]] = self.server.blobs[value["oid"]]
            elif key == "deletedFile" and tree.pop(value["path"], None) is None:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        found.commits.append(tree)
        return {
            "commitOid": found.head,
            "commitUrl": f"{self.server.url}/datasets/{repo}/commit/{found.head}",
        }

    def resolve(self, repo, revision, name):
        found = self.find(repo)
        if (content := found.at(revision).get(name)) is None:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        commit = found.head if revision == "main" else revision
        self.extra = {"X-Repo-Commit": commit, "ETag": f'"{hashlib.sha256(content).hexdigest()}"'}
        return content

    def hardware(self):
        gpu = {"type": "gpu", "model": "A100", "manufacturer": "Nvidia"}
        price = {"unitCostMicroUSD": 50_000, "unitCostUSD": 0.05, "unitLabel": "minute"}
        return [
            {"name": name, "prettyName": name, "cpu": "8 vCPU", "ram": "32 GB", **price}
            | {"accelerator": gpu | {"quantity": str(count), "vram": f"{80 * count} GB"} if count else None}
            for name, count in FLAVORS.items()
        ]

    def list_jobs(self, owner):
        self.require_writer(owner)
        query = parse_qs(urlsplit(self.path).query)
        return [
            job | {"secrets": list(job.get("secrets", ()))}
            for job in self.server.jobs
            if job["status"]["stage"] in query.get("stage", [job["status"]["stage"]])
            and {f"{key}={value}" for key, value in job["labels"].items()} >= set(query.get("label", ()))
        ]

    def run_job(self, owner):
        self.require_writer(owner)
        job = json.loads(self.body)
        if job["flavor"] not in FLAVORS or not job.get("dockerImage") or not job["command"]:
            raise Refusal(400, "A job needs a known flavor, an image and a command")
        if not all(re.fullmatch(r"[\w-]{1,100}", text) for pair in job["labels"].items() for text in pair):
            raise Refusal(400, "A label has only letters, digits, dashes and underscores")
        job |= {"id": f"{len(self.server.jobs) + 1:024x}", "status": {"stage": "SCHEDULING"}}
        job["owner"] = {"id": "1", "name": USER if owner == "me" else owner, "type": "user"}
        self.server.jobs.append(job)
        return job | {"secrets": list(job.get("secrets", ()))}
