"""An episode of a Harbor task: the policy has a shell, and when it stops, the tests come in."""

import asyncio
import hashlib
import math
import os
import shlex
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from judgeloop_common.files import read_text
from judgeloop_common.recipe.harbor import HarborConfig
from judgeloop_trainer.data.harbor_tasks import FIELD
from judgeloop_trainer.environments.base import (
    Assignment,
    Episode,
    EpisodeFailed,
    Observation,
    Opening,
    Reward,
    Tool,
)
from judgeloop_trainer.environments.harbor.bubblewrap import Bubblewrap
from judgeloop_trainer.environments.harbor.docker import Docker
from judgeloop_trainer.environments.harbor.programs import last_words
from judgeloop_trainer.environments.harbor.rewards import READ_REWARD, reward_of
from judgeloop_trainer.environments.harbor.sandbox import MAX_OUTPUT_BYTES, ROOT, Provider, Sandbox
from judgeloop_trainer.environments.harbor.task import Task
from judgeloop_trainer.environments.harbor.user_sandbox import UserSandboxes

_SHELL = Tool(
    "shell",
    "Run a bash command in the working folder. Each call is a new shell.",
    {"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]},
)
_REWARD_SETTINGS = {
    "allow_network",
    "command_seconds",
    "partial_credit_weight",
    "reward_name",
    "image",
    "options",
}
_CHORE_SECONDS = 120
_SHORTEST_SECRET = 8

_BASH = ("bash", "--norc", "-c")  # with a socket as its input, bash would read the policy's .bashrc
_UNPACK = "tar -x -m -p --no-same-owner -f -"
_PREPARE = "mkdir -p /logs && mkdir -p -m 777 /logs/agent /logs/artifacts /logs/verifier {workdir}"
_BRING_TESTS = """
chmod -R u+rwX /logs /tests 2>/dev/null; rm -rf /logs/verifier /tests 2>/dev/null
mkdir -p /tests && mkdir -p -m 777 /logs/verifier || exit
mkdir -p {workdir}
left=$(ls -A /tests && ls -A /logs/verifier) && [ -z "$left" ] || exit
"""
# Through a file, because a server that the tests leave running would hold a pipe open.
_RUN_TESTS = (
    "/tests/test.sh >/logs/verifier/test-stdout.txt 2>&1; tail -c 65536 /logs/verifier/test-stdout.txt"
)


class Harbor:
    def __init__(self, config: HarborConfig) -> None:
        self._config = config
        self.fingerprint = config.model_dump(include=_REWARD_SETTINGS)
        self._provider: Provider
        if config.file:
            code = read_text(config.file, "sandbox's file")
            self.fingerprint["file"] = hashlib.sha256(code.encode()).hexdigest()
            self._provider = UserSandboxes(config)
        else:
            self._provider = Docker(config.image) if config.sandbox == "docker" else Bubblewrap()

    def check(self, assignment: Assignment) -> None:
        self._task(assignment)

    def running(self) -> AbstractAsyncContextManager[object]:
        return self._provider.running()

    @asynccontextmanager
    async def episode(self, assignment: Assignment) -> AsyncIterator[Episode]:
        task = await asyncio.to_thread(self._task, assignment)
        sandbox = self._provider.new()
        try:
            episode = _Terminal(task, sandbox, self._config)
            await episode.open()
            yield episode
        finally:
            await sandbox.close()

    def _task(self, assignment: Assignment) -> Task:
        task = Task(assignment.fields.get(FIELD), self._config)
        self._provider.check(task.spec)
        return task


class _Terminal:
    opening = Opening([_SHELL])

    def __init__(self, task: Task, sandbox: Sandbox, config: HarborConfig) -> None:
        self._task, self._sandbox, self._config = task, sandbox, config
        self._seconds_left = task.agent.timeout_sec or math.inf
        self._workdir = "/"
        self._was_used = False

    async def open(self) -> None:
        images_own = await self._sandbox.start(self._task.spec)
        self._workdir = shlex.quote(self._task.spec.workdir or images_own or "/")
        script, tar = _PREPARE.format(workdir=self._workdir), b""
        if not self._task.has_dockerfile:
            script += f" && {_UNPACK} -C {self._workdir}"
            tar = await asyncio.to_thread(self._task.tar, "environment")
        await self._chore(script, tar, "The sandbox was not prepared")

    async def call(self, tool: str, arguments: dict[str, Any]) -> Observation:
        if not isinstance(command := arguments["command"], str):
            return Observation("Error: `command` must be a string.")
        seconds, started = min(self._config.command_seconds, self._seconds_left), time.monotonic()
        code, output = await self._shell(command, self._task.agent_variables, self._task.agent.user, seconds)
        self._seconds_left -= time.monotonic() - started
        self._was_used = True
        note = f"[exit code {code}]" if code else "" if output.strip() else "[no output]"
        if code is None:
            await self._sandbox.stop_processes()
            why = "for too much output" if len(output) >= MAX_OUTPUT_BYTES else f"after {seconds:.3g} s"
            note = f"[stopped {why}, with all other processes]"
        text = self._without_secrets(output).decode(errors="replace").rstrip()
        return Observation("\n".join(filter(None, [text, note])), done=self._seconds_left <= 0)

    async def finish(self, answer: str) -> Reward:
        task = self._task
        await self._sandbox.stop_processes()
        bring = f"{_BRING_TESTS.format(workdir=self._workdir)}{_UNPACK} -C /tests && chmod +x /tests/test.sh"
        await self._chore(bring, await asyncio.to_thread(task.tar, "tests"), "The tests were not copied in")
        seconds = min(task.verifier.timeout_sec, 0.9 * self._config.timeout_seconds)
        code, output = await self._shell(_RUN_TESTS, task.test_variables, task.verifier.user, seconds)
        if code is None and self._was_used:  # an endless loop is an ordinary wrong answer
            return Reward(0, {"tests_overran": 1})
        if code is None:
            raise EpisodeFailed(f"The tests did not end within {seconds:g} s.")
        await self._sandbox.stop_processes()
        output = self._without_secrets(output)
        missing = f"The tests wrote no reward file. Their output ends {last_words(output)!r}"
        printed = await self._chore(READ_REWARD, b"", missing)
        return reward_of(printed, output.decode(errors="replace"), self._config)

    async def _shell(
        self, command: str, variables: Mapping[str, str], user: str | None, seconds: float
    ) -> tuple[int | None, bytes]:
        """The script travels as input, since any user of this machine can read a program's arguments."""
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        script = f"{exports}cd {self._workdir}\n{command}".encode(errors="replace")
        return await self._sandbox.run([*_BASH, 'exec 2>&1; eval "$(cat)"'], script, user, seconds)

    async def _chore(self, script: str, stdin: bytes, failure: str) -> bytes:
        code, output = await self._sandbox.run([*_BASH, script], stdin, ROOT, _CHORE_SECONDS)
        output = self._without_secrets(output)
        if code != 0:
            raise EpisodeFailed(f"{failure}. {last_words(output)}".strip())
        return output

    def _without_secrets(self, output: bytes) -> bytes:
        """What a sandbox prints ends up in the run folder."""
        for name in self._config.allow_variables:
            if len(secret := os.environ.get(name, "")) >= _SHORTEST_SECRET:
                output = output.replace(os.fsencode(secret), f"${{{name}}}".encode())
        return output
