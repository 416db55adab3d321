"""`docker compose` and curl, as a user at the engine's machine would call them."""

import json
import re
import time

from tests.support.services import wait_for


class Compose:
    def __init__(self, engine, checkout):
        self.engine, self.checkout = engine, checkout

    def __call__(self, *arguments, **options):
        # One at a time: this engine's builder would make a shared layer once for each image.
        return self.engine.docker("compose", "--parallel=1", *arguments, cwd=self.checkout, **options)

    def configure(self, **settings):
        """Write .env, with settings that .env.example lists."""
        example = (self.checkout / ".env.example").read_text()
        assert all(re.search(f"^# {name}=", example, re.MULTILINE) for name in settings)
        (self.checkout / ".env").write_text("".join(f'{k}="{v}"\n' for k, v in settings.items()))

    def up(self, *services):
        self("up", "--build", "--detach", "--wait", *services)

    def containers(self):
        found = json.loads(
            self.engine.docker("inspect", *self("ps", "--all", "--quiet").stdout.split()).stdout
        )
        return {each["Config"]["Labels"]["com.docker.compose.service"]: each for each in found}

    def token(self):
        return self("exec", "-T", "judge", "cat", "/token/value").stdout.strip()

    def curl(self, port, route, *options):
        """The status and the body."""
        command = ["curl", "--silent", "--noproxy", "*", "--write-out", "\n%{http_code}", *options]
        reply = self.engine.network.run(*command, f"http://127.0.0.1:{port}{route}", check=False)
        body, _, status = reply.stdout.rpartition("\n")
        return int(status), body

    def reward(self, port=6010, **request):
        header = f"Authorization: Bearer {self.token()}"
        status, body = self.curl(port, "/v1/reward", "--header", header, "--data", json.dumps(request))
        assert status == 200, body
        return json.loads(body)

    def metric(self, port, name):
        found = re.search(rf"^{name} (\S+)$", self.curl(port, "/metrics")[1], re.MULTILINE)
        return float(found[1]) if found else 0

    def wait_for_step(self, step):
        def reached():
            time.sleep(2)
            trainer = self.containers()["trainer"]
            assert trainer["State"]["Running"] and not trainer["RestartCount"], "the trainer has ended"
            return self.metric(6030, "judgeloop_trainer_step") >= step

        wait_for(reached, timeout=1200)

    def copy_run(self, name, destination):
        self("cp", f"trainer:/runs/{name}", destination)
        return destination
