"""A prompt as the chat template is given it, so that the policy sees all of it.

Many templates leave out, without an error, what their model was not trained on: tools, earlier calls and
their results, or the system message. What a template would lose is written as text in messages that it keeps.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TYPE_CHECKING, Any

from judgeloop_common.errors import InputError
from judgeloop_store.content import joined
from judgeloop_store.data.messages import Message, with_calls_as_text, with_system
from judgeloop_store.data.prompts import Prompt
from judgeloop_store.data.tools import Tool

if TYPE_CHECKING:
    from judgeloop_store.tokenizer import PolicyTokenizer

_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Chat:
    """The messages, variables and tools that a chat template is given."""

    messages: list[Message]
    variables: Mapping[str, Any]
    tools: Sequence[Tool] = ()

    @property
    def template_args(self) -> Mapping[str, Any]:
        return {**self.variables, "tools": list(self.tools)} if self.tools else self.variables


def chat_for(prompt: Prompt, variables: Mapping[str, Any], tokenizer: "PolicyTokenizer") -> Chat:
    """Return the prompt in a form that the template shows whole. Its variables override the recipe's."""

    def defused(value: Any) -> Any:
        """The tokenizer looks for quoted control tokens only in the messages' content."""
        return value and json.loads(tokenizer.defuse(json.dumps(value, ensure_ascii=False)))

    messages = [
        each | {"tool_calls": defused(each["tool_calls"])} if "tool_calls" in each else each
        for each in prompt.messages
    ]
    chat = Chat(messages, {**variables, **defused(prompt.template_args)}, defused(prompt.tools))
    is_plain = not chat.tools and all(each["role"] == "user" for each in messages)
    return chat if is_plain else _fitted(chat, tokenizer)


def _fitted(chat: Chat, tokenizer: "PolicyTokenizer") -> Chat:
    """Return the chat with the fewest rewrites after which the template shows all of it."""
    trial, sentinels = _with_sentinels(chat)
    for count in range(len(_REWRITES) + 1):
        for rewrites in combinations(_REWRITES, count):
            with suppress(InputError):  # the template refuses it in this form
                tried = _rewritten(trial, rewrites)
                rendered = tokenizer.render(tried.messages, tried.template_args)
                if all(each in rendered for each in sentinels):
                    return _rewritten(chat, rewrites)
    tokenizer.render(chat.messages, chat.template_args)  # the template's own error says the most
    raise InputError(
        "the chat template leaves out its system message, tools or tool calls, even as the user's words. "
        "Set model.chat_template to one that shows every message."
    )


def _with_sentinels(chat: Chat) -> tuple[Chat, list[str]]:
    """Copy the chat with a unique string in each piece that a template may lose, and list those strings.

    A piece's own text would not show that it was kept, since that text may occur elsewhere too.
    """
    trial, sentinels = deepcopy(chat), list[str]()

    def sentinel() -> str:
        sentinels.append(f"_shown_{len(sentinels)}_")
        return sentinels[-1]

    calls = [call for message in trial.messages for call in message.get("tool_calls", ())]
    for each in [*calls, *trial.tools]:
        each["function"]["name"] += sentinel()
    for message in trial.messages:
        if message["role"] in (*_SYSTEM_ROLES, "tool") and message["content"].strip():
            message["content"] += sentinel()
    return trial, sentinels


def _rewritten(chat: Chat, rewrites: tuple[Callable[[Chat], Chat], ...]) -> Chat:
    for rewrite in rewrites:
        chat = rewrite(chat)
    return chat


def _tools_as_text(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in chat.tools)
    text = (
        f'You have these tools:\n{listed}\nTo call one, write a JSON object with its "name" and "arguments".'
    )
    return Chat(with_system(chat.messages, text), chat.variables)


def _arguments_as_text(chat: Chat) -> Chat:
    """DeepSeek's templates take a call's arguments as JSON text."""
    messages = deepcopy(chat.messages)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return replace(chat, messages=messages)


def _calls_as_text(chat: Chat) -> Chat:
    messages = [
        {"role": "user" if each["role"] == "tool" else each["role"], "content": with_calls_as_text(each)}
        | ({"weight": 0} if each.get("weight") in (0, "0") else {})
        for each in chat.messages
    ]
    return replace(chat, messages=_merged(messages))


def _system_as_user(chat: Chat) -> Chat:
    messages = [each | {"role": "user"} if each["role"] in _SYSTEM_ROLES else each for each in chat.messages]
    return replace(chat, messages=_merged(messages))


def _merged(messages: list[Message]) -> list[Message]:
    """Some templates insist that the user and the assistant take turns."""
    merged: list[Message] = []
    for message in messages:
        has_same_role = bool(merged) and merged[-1]["role"] == message["role"]
        if has_same_role and message["role"] != "tool" and "tool_calls" not in merged[-1]:
            message = message | {
                "content": joined(merged.pop()["content"], message["content"], between="\n\n")
            }
        merged.append(message)
    return merged


_REWRITES = (_tools_as_text, _arguments_as_text, _calls_as_text, _system_as_user)
