"""An OpenEnv server as an environment: one that takes plain actions, or one that has tools."""

import logging
import os
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from functools import cache
from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_common.recipe.tool_servers import OpenEnvConfig
from judgeloop_trainer.data.columns import look_up
from judgeloop_trainer.environments.base import (
    NOT_SHOWN,
    Assignment,
    Episode,
    EpisodeFailed,
    Observation,
    Opening,
    RawImage,
    Reward,
    Tool,
)
from judgeloop_trainer.environments.openenv_sessions import Refusal, Replicas, Session
from judgeloop_trainer.environments.tool_results import as_text, raw_image, result_images, result_text

log = logging.getLogger(__name__)

_REJECTED_BY_VALIDATOR = ("unknown type: <class 'ValueError'>", "unknown type: <class 'AssertionError'>")
"""When an action's own validator objects, the server fails to write the error, and ends the session."""


class OpenEnv:
    def __init__(self, config: OpenEnvConfig) -> None:
        token = os.environ.get(config.token_env, "").strip() if config.token_env else None
        if token == "":
            raise InputError(f"{config.token_env} is not set, and the environment's `token_env` names it.")
        self.fingerprint = [
            config.reset,
            config.reset_fields,
            config.observation_fields,
            config.reward_fields,
        ]
        self._config = config
        self._replicas = Replicas(config.url, token)
        self._schema: dict[str, Any] | None = None

    def check(self, assignment: Assignment) -> None:
        self._reset_arguments(assignment)

    def running(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    @asynccontextmanager
    async def episode(self, assignment: Assignment) -> AsyncIterator[Episode]:
        async with self._replicas.session(self._reset_arguments(assignment)) as (session, first):
            self._schema = self._schema or await session.action_schema()
            episode = _OpenEnvEpisode(self._config, session, first, _has_tools(self._schema))
            try:
                await episode.open(self._schema)
                yield episode
            except Refusal as refusal:
                raise refusal.blaming(session.url) from None

    def _reset_arguments(self, assignment: Assignment) -> dict[str, Any]:
        row = {"prompt": assignment.prompt, "reference": assignment.reference, **assignment.fields}
        own = {name: look_up(row, name) for name in self._config.reset_fields}
        if missing := [name for name, value in own.items() if value is None]:
            raise InputError(f"it has no `{missing[0]}`, which `reset_fields` names.")
        return {"seed": assignment.seed, **self._config.reset, **own}


class _OpenEnvEpisode:
    def __init__(self, config: OpenEnvConfig, session: Session, first: dict[str, Any], tools: bool) -> None:
        self.opening = Opening()
        self._config, self._session, self._last, self._has_tools = config, session, first, tools
        self._earned = 0.0

    async def open(self, schema: dict[str, Any]) -> None:
        first, config = self._last["observation"], self._config
        for path in (*config.reward_fields, *config.image_fields, *(config.observation_fields or ())):
            if path.partition(".")[0] == "metadata" and "metadata" not in first:
                raise InputError(
                    f"The recipe names `{path}`, but {self._session.url} sends no metadata, like all servers "
                    "of openenv-core 0.2. Upgrade it, or make that a field of the observation."
                )
        text, images = self._shown(first)
        if not self._has_tools:
            own = {name: each for name, each in schema.get("properties", {}).items() if name != "metadata"}
            parameters = {key: schema[key] for key in ("type", "required", "$defs") if key in schema}
            tool = Tool(
                "step", schema.get("description", "Take an action."), parameters | {"properties": own}
            )
            self.opening = Opening([tool], text, until_done=True, images=images)
            return
        listed = (await self._session.ask("step", {"type": "list_tools"}))["observation"].get("tools")
        if not listed:
            raise EpisodeFailed(f"The OpenEnv server {self._session.url} lists no tools.")
        tools = [Tool(t["name"], t.get("description", ""), t.get("input_schema", {})) for t in listed]
        self.opening = Opening(tools, text, images=images)

    async def call(self, tool: str, arguments: dict[str, Any]) -> Observation:
        action = {"type": "call_tool", "tool_name": tool, "arguments": arguments}
        try:
            self._last = await self._session.ask("step", action if self._has_tools else arguments)
        except Refusal as refusal:
            if refusal.code == "VALIDATION_ERROR":
                return Observation(f"Error: {_problems(refusal.details)}")
            if refusal.code == "SESSION_ERROR" and str(refusal).endswith(_REJECTED_BY_VALIDATOR):
                return Observation("Error: this action is not valid.", done=True)
            raise
        self._earned += _number("reward", self._last.get("reward"))
        seen = self._last["observation"]
        if not (self._has_tools and "tool_name" in seen):
            text, images = self._shown(seen)
        elif isinstance(error := seen.get("error"), dict):
            text, images = f"Error: {error.get('message')}", []
        else:
            text, images = result_text(seen.get("result")), result_images(seen.get("result"))
        return Observation(text, bool(self._last.get("done")), images)

    async def finish(self, answer: str) -> Reward:
        score, parts = self._earned, {"steps": self._earned} if self._config.reward_fields else {}
        for path, weight in self._config.reward_fields.items():
            value = _field(self._last["observation"], path)
            if value is None and self._last.get("done"):
                _warn_once(f"An episode was done without `{path}` (reward_fields), which then counts as 0.")
            part = parts[path.removeprefix("metadata.")] = _number(path, value)
            score += weight * part
        return Reward(score, parts)

    def _shown(self, observation: dict[str, Any]) -> tuple[str, list[RawImage]]:
        """The text, with a line for each image, and the images."""
        paths = self._config.image_fields
        images = [raw_image(value) for path in paths if (value := _field(observation, path))]
        for path in paths:
            observation = _without(observation, path)
        return "\n".join(filter(None, [self._text(observation), *[NOT_SHOWN] * len(images)])), images

    def _text(self, observation: dict[str, Any]) -> str:
        if (paths := self._config.observation_fields) is None:
            fields = {name: value for name, value in observation.items() if name != "metadata"}
        else:
            fields = {path.removeprefix("metadata."): _field(observation, path) for path in paths}
        match [(name, value) for name, value in fields.items() if value is not None]:
            case []:
                return ""
            case [(_, str(text))]:
                return text
            case several:
                return as_text(dict(several))


def _has_tools(schema: Mapping[str, Any]) -> bool:
    """Such a server declares one of the two tool actions, or else the base class of all actions."""
    kind = schema.get("properties", {}).get("type", {}).get("default")
    return kind in ("call_tool", "list_tools") or schema.get("properties", {}).keys() == {"metadata"}


def _problems(details: Mapping[str, Any]) -> str:
    each = [
        f"{'.'.join(map(str, one.get('loc', ())))}: {one.get('msg')}" for one in details.get("errors", ())
    ]
    return "; ".join(each) or str(details.get("message"))


def _field(observation: Any, path: str) -> Any:
    for name in path.split("."):
        observation = observation.get(name) if isinstance(observation, dict) else None
    return observation


def _without(observation: dict[str, Any], path: str) -> dict[str, Any]:
    name, _, inner = path.partition(".")
    if inner and isinstance(observation.get(name), dict):
        return observation | {name: _without(observation[name], inner)}
    return {key: value for key, value in observation.items() if key != path}


def _number(name: str, value: Any) -> float:
    if not isinstance(value, int | float | None):
        raise EpisodeFailed(f"The OpenEnv server's `{name}` is {value!r:.100}, and not a number.")
    return float(value or 0)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
