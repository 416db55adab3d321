"""From a record's columns to a supervised example: a conversation that ends with an answer to learn."""

from typing import Any

from judgeloop_common.errors import InputError
from judgeloop_store.data import instructions
from judgeloop_store.data.cells import as_text, plain, unpacked
from judgeloop_store.data.columns import by_column_name, column_name
from judgeloop_store.data.messages import Message, from_sharegpt, read_messages, with_images, with_plain_calls
from judgeloop_store.data.prompts import Prompt, PromptBuilder

_CONVERSATIONS = ("messages", "conversations", "conversation")
_ANSWERS = ("completion", "response", "output", "answer")
"""Beside a worked solution, `answer` is often only its last line."""


def is_learnt(message: Message) -> bool:
    """Tell whether a message carries loss. As in OpenAI's files, `weight: 0` makes an answer mere context."""
    has_content = bool(str(message["content"]).strip() or message.get("tool_calls"))
    return message["role"] == "assistant" and has_content and message.get("weight") not in (0, "0")


class ExampleBuilder(PromptBuilder):
    """Makes a `Prompt` of each record whose messages hold the answers too, and end with the last of them."""

    @property
    def expected_columns(self) -> set[str]:
        return super().expected_columns | set(_ANSWERS)

    def build(self, record: dict[str, Any]) -> Prompt:
        own = by_column_name(plain(record))
        fields = self._mapped(own)
        stated = own.keys() | set(map(column_name, self._fields))
        written, images = with_images(self._take_messages(fields, stated), self._take_images(fields, stated))
        task = as_text(fields.get("task") or fields.get("data_source"))
        columns = {name: fields[name] for name in fields.keys() & stated - self._placed}
        template_args = instructions.template_variables(columns)
        if "tools" in template_args:
            columns["tools"] = template_args.pop("tools")
        messages, tools = self._instructed(written, columns, task)
        return Prompt(messages, task and task.strip(), None, {}, images, template_args, tools)

    def _take_messages(self, fields: dict[str, Any], stated: set[str]) -> list[Message]:
        columns = ", ".join(fields)
        has_conversation = any(as_text(fields.get(name)) for name in stated.intersection(_CONVERSATIONS))
        if has_conversation and "prompt" not in self._fields and not self._template:
            fields.pop("prompt", None)  # many chat data sets repeat their first question there
        cell, _ = self._take_prompt(fields, stated)
        messages = with_plain_calls(read_messages(from_sharegpt(cell) or cell))
        names = ("completion",) if "completion" in fields else _ANSWERS
        answer = next((fields[name] for name in names if as_text(fields.get(name))), None)
        is_answered = bool(messages) and messages[-1]["role"] == "assistant"
        if "completion" in fields and answer is None and not is_answered:
            raise InputError(
                "it has no answer to learn: its `completion` is blank. See data.fields.completion."
            )
        if is_answered and as_text(fields.get("completion")):
            raise InputError("its prompt ends with an answer, and `completion` is another. Keep only one.")
        if answer is not None and not is_answered:
            messages = [_as_context(each) for each in messages] + _answer_messages(answer)
        first_question = next((n for n, each in enumerate(messages) if each["role"] == "user"), len(messages))
        messages[:first_question] = map(_as_context, messages[:first_question])  # such as a greeting
        learnt = [number for number, message in enumerate(messages) if is_learnt(message)]
        if not learnt:
            raise InputError(
                "it has no answer to learn: no `completion`, and no message of the assistant's after one of "
                f"the user's. It has: {columns}. If the answer is one of those, set data.fields.completion."
            )
        return messages[: learnt[-1] + 1]


def _as_context(message: Message) -> Message:
    return message | {"weight": 0} if message["role"] == "assistant" else message


def _answer_messages(cell: Any) -> list[Message]:
    """An answer is text, or messages as in TRL. Any other JSON is learnt as the text that spells it."""
    listed = unpacked(cell)
    listed = [listed] if isinstance(listed, dict) else listed
    if isinstance(listed, list) and listed and all(isinstance(m, dict) and "role" in m for m in listed):
        messages = [message for message in listed if message.keys() & {"content", "tool_calls"}]
        if len(messages) == len(listed):
            return with_plain_calls(read_messages(messages))
    return [{"role": "assistant", "content": as_text(cell)}]
