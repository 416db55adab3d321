"""An episode's messages as exact tokens.

Each context is what the chat template makes of the messages so far, so that training sees what inference
will. Where that text continues the last sequence, its ids do too, and sampled ids are never encoded again.
Where the template rewrites the past, as Qwen3's does with thinking, a new sequence branches off.
"""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from judgeloop_trainer.content import edited
from judgeloop_trainer.environments.messages import Message
from judgeloop_trainer.learner.messages import Tokens, Turn, common_length
from judgeloop_trainer.pictures import Picture

if TYPE_CHECKING:
    from judgeloop_trainer.tokenizer import PolicyTokenizer


class Conversation:
    def __init__(
        self, tokenizer: "PolicyTokenizer", prompt_ids: Tokens, template_args: Mapping[str, Any]
    ) -> None:
        self.context = prompt_ids
        """What the policy's next message follows."""
        self.messages: list[Message] = []
        self.pictures: list[Picture] = []
        """One for each image part of the messages."""
        self.turns: list[Turn] = []
        self._tokenizer, self._template_args = tokenizer, template_args
        self._sequence = prompt_ids
        self._text = ""
        self._joints = [(0, 0, 0)]
        """Where `_text` and `_sequence` are known to correspond: in characters, tokens and pictures."""

    def hear(self, messages: Sequence[Message], pictures: Sequence[Picture] = ()) -> None:
        """If it raises, nothing was heard."""
        heard, seen = [*self.messages, *messages], [*self.pictures, *pictures]
        defused = [each | {"content": edited(each["content"], self._tokenizer.defuse)} for each in heard]
        text = self._tokenizer.render(defused, self._template_args)
        same = len(self._text if text.startswith(self._text) else os.path.commonprefix([text, self._text]))  # noqa: RUF071
        joints = [joint for joint in self._joints if joint[0] <= same]
        characters, tokens, shown = joints[-1]
        rest = self._tokenizer.with_pictures(self._tokenizer.encode([text[characters:]])[0], seen[shown:])
        self.context = np.concatenate([self._sequence[:tokens], np.array(rest, np.int32)])
        self.messages, self.pictures, self._text = heard, seen, text
        self._joints = [*joints, (len(text), len(self.context), len(seen))]

    def say(self, tokens: Tokens) -> str:
        """Add the policy's message, and return its text."""
        keep = common_length(self._sequence, self.context)
        self.turns.append(Turn(keep, self.context[keep:], len(tokens)))
        self._sequence = np.concatenate([self.context, tokens])
        text = self._tokenizer.response_text(self.context, tokens)
        if self.messages:  # a single turn needs no more
            # The template may close the message with another token than the policy did.
            stop = len(tokens) - (tokens[-1] in self._tokenizer.stop_token_ids)
            for start, end in ((0, stop), (stop, len(tokens))):
                self._text += self._tokenizer.decode(tokens[start:end].tolist())
                self._joints.append((len(self._text), len(self.context) + end, len(self.pictures)))
        self.messages.append({"role": "assistant", "content": text})
        return text
