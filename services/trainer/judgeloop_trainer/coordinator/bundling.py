"""A group's samples as the learner takes them: what they all begin with, and what is each one's own."""

from dataclasses import replace

import numpy as np

from judgeloop_trainer.learner.messages import Bundle, Completion, Tokens, Turn, common_length


def bundle(prompt: Tokens, completions: list[Completion]) -> Bundle:
    """Episodes share more than the row's prompt, or less: the tools, and mostly the first observation."""
    if not (completions and completions[0].turns):
        return Bundle(prompt, completions)
    firsts = [completion.turns[0] for completion in completions]
    contexts = [np.concatenate([prompt[: first.keep], first.given]) for first in firsts]
    shared = min(common_length(contexts[0], context) for context in contexts)
    rebased = [
        replace(completion, turns=[Turn(shared, context[shared:], first.sampled), *completion.turns[1:]])
        for completion, first, context in zip(completions, firsts, contexts, strict=True)
    ]
    return Bundle(contexts[0][:shared], rebased)
