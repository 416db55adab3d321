"""What a task asks for in its task.toml, and what the recipe grants."""

import hashlib
import os
import re
import tomllib
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, ValidationError

from judgeloop_common.errors import InputError, summarize
from judgeloop_common.recipe.harbor import HarborConfig
from judgeloop_trainer.data.harbor_tasks import load_task
from judgeloop_trainer.environments.harbor.archives import Files, as_tar, below
from judgeloop_trainer.environments.harbor.sandbox import ROOT, Spec

_REFERENCE = re.compile(r"\$\{(?P<name>[^}:]+)(:-(?P<default>.*))?\}")
_Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Word = Annotated[str, Field(pattern=r"^[!-~]*$")]


class _Table(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)
    network_mode: Literal["public", "no-network", "allowlist"] = "public"
    env: dict[_Name, str] = {}


class _Agent(_Table):
    timeout_sec: PositiveFloat | None = None
    user: _Word | None = None


class _Verifier(_Table):
    timeout_sec: PositiveFloat = 600
    user: _Word | None = None
    environment_mode: str = "shared"
    environment: Any = None


class _Environment(_Table):
    docker_image: _Word | None = None
    build_timeout_sec: PositiveFloat = 600
    cpus: PositiveFloat | None = None
    memory_mb: PositiveInt | None = None
    workdir: Annotated[str, Field(pattern=r"^/[^\x00]*$")] | None = None
    allow_internet: bool = True
    os: str = "linux"
    gpus: int = 0
    mcp_servers: Any = None


class _Settings(BaseModel):
    agent: _Agent = _Agent()
    verifier: _Verifier = _Verifier()
    environment: _Environment = _Environment()
    steps: Any = None


class Task:
    """It keeps none of the files, which may be large, and reads them again when they are needed."""

    def __init__(self, digest: Any, config: HarborConfig) -> None:
        self._digest = digest
        files = load_task(digest)
        settings = _read_settings(files)
        self.agent, self.verifier, wanted = settings.agent, settings.verifier, settings.environment
        self.agent_variables = _variables(wanted.env, config)
        self.test_variables = self.agent_variables | _variables(self.verifier.env, config)
        self.has_dockerfile = "environment/Dockerfile" in files
        image, is_built = wanted.docker_image, self.has_dockerfile and not wanted.docker_image
        if is_built:  # tasks with the same environment share an image
            image = f"judgeloop-task:{hashlib.sha256(as_tar(below('environment/', files))).hexdigest()[:32]}"
        modes = {table.network_mode for table in (wanted, self.agent, self.verifier)}
        self.spec = Spec(
            image=image or None,
            context=(lambda: self.tar("environment")) if is_built else None,
            build_seconds=wanted.build_timeout_sec,
            workdir=wanted.workdir or (None if image else "/app"),
            users=frozenset(filter(None, (self.agent.user, self.verifier.user))) - {"root", ROOT},
            network=config.allow_network and wanted.allow_internet and modes == {"public"},
            cpus=min(config.cpus, wanted.cpus or config.cpus),
            memory_mb=min(config.memory_mb, wanted.memory_mb or config.memory_mb),
            max_processes=config.max_processes,
        )

    def tar(self, folder: str) -> bytes:
        return as_tar(below(f"{folder}/", load_task(self._digest)))


def _read_settings(files: Files) -> _Settings:
    try:
        settings = _Settings.model_validate(tomllib.loads(files["task.toml"].data.decode("utf-8-sig")))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"task.toml, {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"task.toml is not valid TOML: {summarize(error)}.") from None
    verifier, environment = settings.verifier, settings.environment
    beyond_us = {
        "Docker Compose": any(f"environment/docker-compose.{end}" in files for end in ("yaml", "yml")),
        "several steps": settings.steps,
        "a separate verifier": verifier.environment_mode != "shared" or verifier.environment is not None,
        "MCP servers": environment.mcp_servers,
        "GPUs": environment.gpus,
        environment.os: environment.os.lower() != "linux",
    }
    if needs := [name for name, is_needed in beyond_us.items() if is_needed]:
        raise InputError(f"the task needs {' and '.join(needs)}, which judgeloop cannot give. Leave it out.")
    return settings


def _variables(written: dict[str, str], config: HarborConfig) -> dict[str, str]:
    def value(text: str) -> str:
        if not (reference := _REFERENCE.fullmatch(text)):
            return text
        name, default = reference.group("name", "default")
        is_allowed = name in config.allow_variables
        found: str | None = os.environ.get(name, default) if is_allowed else default
        if found is None:
            advice = "Set it" if is_allowed else "To hand it over, list it in `allow_variables`"
            raise InputError(f"the task asks for the environment variable {name}. {advice}.")
        return found

    return {name: value(text) for name, text in written.items()}
