"""Finds the tokens of a conversation that supervised tuning learns: each answer, and its end of turn.

An answer is learnt in the context that the policy would be given for it, which is the earlier messages and
the template's prompt for an answer. So a template needs no markers, and one that rewrites the past, as
Qwen3's does with thinking, is trained as it will be used. The result has the form of an episode.
"""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from judgeloop_common.errors import InputError
from judgeloop_common.response.thinking import MARKERS
from judgeloop_store.content import IMAGE, edited, parts
from judgeloop_store.data.examples import is_learnt
from judgeloop_store.data.messages import Message
from judgeloop_store.data.rendering import Chat
from judgeloop_store.images import ContextImage
from judgeloop_store.tokens import Tokens, Turn, common_length

if TYPE_CHECKING:
    from judgeloop_store.tokenizer import PolicyTokenizer

_OPENER, _CLOSER = ("|".join(map(re.escape, markers)) for markers in (MARKERS, MARKERS.values()))
_PREFILL = re.compile(
    rf"(?:(?:{_OPENER})\s*(?P<closed>(?:{_CLOSER})\s*)?|(?P<only_closed>(?:{_CLOSER})\s*))\Z"
)
"""Some templates open the answer's thinking in the prompt, or write an empty block to turn thinking off."""
_HIDDEN_CLOSER = "\0end of thinking\0"
_THINKING_FIELDS = ("thinking", "reasoning", "reasoning_content")
_LAST_WORD_CHARACTERS = 24
_NOT_FOUND = (
    "the assistant's turns cannot be found in what the chat template writes: {}. "
    "Set model.chat_template to one that writes each answer after its prompt for an answer."
)


@dataclass(frozen=True)
class TokenisedExample:
    prompt_ids: Tokens
    """The context of the first answer."""
    tokens: Tokens
    """The tokens of all answers, which carry the loss."""
    turns: list[Turn]
    length: int
    """The number of tokens in its longest sequence."""


def tokenise_example(
    chat: Chat, images: list[ContextImage], tokenizer: "PolicyTokenizer"
) -> TokenisedExample:
    """Tokenise a conversation that ends with an answer. Raises if the template hides an answer."""
    finder = _AnswerFinder(chat, tokenizer)
    contexts, answers, shown = [], [], 0
    for number, message in enumerate(chat.messages):
        shown += parts(message["content"]).count(IMAGE)
        if is_learnt(message):
            context, answer = finder.context_and_answer(number)
            contexts.append(np.array(tokenizer.with_images(context, images[:shown]), np.int32))
            answers.append(np.array(answer, np.int32))
    if not answers:
        raise InputError(_NOT_FOUND.format("it joins an answer to a message that is not learnt"))
    turns, sequence, length = [], contexts[0], 0
    for context_ids, answer_ids in zip(contexts, answers, strict=True):
        keep = common_length(sequence, context_ids)
        turns.append(Turn(keep, context_ids[keep:], len(answer_ids)))
        sequence = np.concatenate([context_ids, answer_ids])
        length = max(length, len(sequence))
    return TokenisedExample(contexts[0], np.concatenate(answers), turns, length)


class _AnswerFinder:
    """Renders and encodes one conversation, answer by answer."""

    def __init__(self, chat: Chat, tokenizer: "PolicyTokenizer") -> None:
        self._tokenizer = tokenizer
        self._arguments = chat.template_args
        self._messages = [self._defused(message) for message in chat.messages]
        self._encoded: dict[str, list[int]] = {}
        """The ids of each piece of text so far, so that a long conversation is encoded once."""

    def context_and_answer(self, number: int) -> tuple[list[int], list[int]]:
        """Return the ids before the answer in this message, and its own up to its end of turn."""
        context, written = self._split(number)
        context_ids, answer_ids = self._encode_apart(context, written)
        if (stop := self._first_stop(answer_ids)) is not None:
            return context_ids, answer_ids[: stop + 1]
        message = self._messages[number]
        if not message.get("tool_calls"):  # what follows the last word is the template's
            last_word = _last_word(message)
            written = written[: written.rindex(last_word) + len(last_word)]
        context_ids, answer_ids = self._encode_apart(context, written.rstrip())
        return context_ids, [*answer_ids, self._end_of_turn(number, written)]

    def _split(self, number: int) -> tuple[str, str]:
        """Return the text before an answer, and all that the template writes for that answer."""
        context, whole = self._render(self._messages[:number], prompting=True), self._render_answered(number)
        prefill = _PREFILL.search(context, max(len(context) - 100, 0))
        if whole.startswith(context):
            written = whole[len(context) :]
        else:
            opening = context[: prefill.start()] if prefill else context
            written = self._after(opening, whole)
            is_closed = bool(prefill and (prefill["closed"] or prefill["only_closed"]))
            opens_thinking = re.match(rf"\s*(?:{_OPENER})", written)
            if opens_thinking or not (is_closed or re.search(_CLOSER, written)):
                context = opening
        if _last_word(self._messages[number]) not in written:
            raise InputError(_NOT_FOUND.format("it leaves out an answer"))
        return context, written

    def _after(self, opening: str, whole: str) -> str:
        """Return what follows `opening` in `whole`, where the template may have written the past anew."""
        if whole.startswith(opening):
            return whole[len(opening) :]
        header = "".join(self._tokenizer.pieces(opening)[-1:]).rstrip()
        if not header or header not in whole:
            raise InputError(_NOT_FOUND.format("an answer does not follow its prompt for an answer"))
        return whole.rpartition(header)[2].removeprefix(opening[len(opening.rstrip()) :])

    def _render_answered(self, number: int) -> str:
        """Return the conversation up to this answer, with any <think> block as the model would write it.

        gpt-oss takes thinking as a field. DeepSeek-R1's template drops it, so it is hidden from that one.
        """
        *earlier, answer = self._messages[: number + 1]
        whole = self._render([*earlier, answer], prompting=False)
        thinking, closer, rest = answer["content"].partition("</think>")
        thinking = thinking.strip().removeprefix("<think>").strip()
        if closer and thinking and "<think>" not in self._tokenizer.chat_template:
            fields = dict.fromkeys(_THINKING_FIELDS, thinking) | {"content": rest.lstrip()}
            if thinking in (native := self._render([*earlier, answer | fields], prompting=False)):
                self._messages[number] = answer | fields
                return native
        if closer and thinking not in whole:
            hidden = answer | {"content": answer["content"].replace(closer, _HIDDEN_CLOSER)}
            return self._render([*earlier, hidden], prompting=False).replace(_HIDDEN_CLOSER, closer)
        return whole

    def _end_of_turn(self, number: int, written: str) -> int:
        """Return the stop token for a template that writes none after a last answer.

        GLM's turn ends with the token that opens the next one. Otherwise it is the model's end of text.
        """
        role = "tool" if self._messages[number].get("tool_calls") else "user"
        following = self._messages[number + 1 : number + 2] or [{"role": role, "content": "?"}]
        *earlier, answer = self._messages[: number + 1]
        ending = written.strip()[-_LAST_WORD_CHARACTERS:]
        if role == "user":  # thinking may be gone from an answer once another turn follows
            answer = answer | {"content": (ending := "_the_answer_")}
        _, found, rest = self._render([*earlier, answer, *following], prompting=False).rpartition(ending)
        stops = self._tokenizer.stop_token_ids
        if found and (first := self._encode(rest.lstrip())[:1]) and first[0] in stops:
            return first[0]
        if not stops:
            raise InputError(_NOT_FOUND.format("no token ends a turn, and the model has no eos_token"))
        return stops[0]

    def _encode_apart(self, context: str, answer: str) -> tuple[list[int], list[int]]:
        """Where one token would span both texts, the context keeps the ids that it has as a prompt."""
        context_ids, whole = self._encode(context), self._encode(context + answer)
        if whole[: len(context_ids)] == context_ids:
            return context_ids, whole[len(context_ids) :]
        answer_ids, decode = self._encode(answer), self._tokenizer.decode
        if decode(context_ids + answer_ids) == decode(whole):
            return context_ids, answer_ids
        shared = common_length(np.array(context_ids), np.array(whole))  # it puts a space before every text
        return whole[: max(shared, 1)], whole[max(shared, 1) :]

    def _encode(self, text: str) -> list[int]:
        pieces = self._tokenizer.pieces(text)
        if new := [piece for piece in pieces if piece not in self._encoded]:
            self._encoded.update(zip(new, self._tokenizer.encode(new), strict=True))
        return [token for piece in pieces for token in self._encoded[piece]]

    def _first_stop(self, ids: list[int]) -> int | None:
        stops = self._tokenizer.stop_token_ids
        return next((place for place, token in enumerate(ids) if token in stops), None)

    def _render(self, messages: list[Message], *, prompting: bool) -> str:
        return self._tokenizer.render(messages, {**self._arguments, "add_generation_prompt": prompting})

    def _defused(self, message: Message) -> Message:
        """A quoted control token must not end a turn. One that closes an answer is its end of turn."""
        if message["role"] != "assistant":
            return message | {"content": edited(message["content"], self._tokenizer.defuse)}
        content = message["content"]
        for stop in (self._tokenizer.decode([token]) for token in self._tokenizer.stop_token_ids):
            if content.rstrip().endswith(stop):
                content = content.rstrip().removesuffix(stop)
        return message | {"content": self._tokenizer.defuse_framing(content)}


def _last_word(answer: Message) -> str:
    """Return the end of an answer, to find it by. Templates lay out thinking, and text beside calls, anew."""
    words = re.split(_CLOSER, answer["content"])[-1].split()
    return "" if answer.get("tool_calls") or not words else str(words[-1][-_LAST_WORD_CHARACTERS:])
