"""A fixed text by which an engine proves that it computes what the learner does."""

from typing import TYPE_CHECKING

import numpy as np

from judgeloop_common.recipe import Recipe
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_trainer.coordinator.learner_process import LearnerProcess

if TYPE_CHECKING:
    from judgeloop_trainer.tokenizer import PolicyTokenizer

_TEXT = "The ferry left at seven, so we waited by the harbour wall and talked about what to cook for dinner."
_TOKENS = 20
_FIRST_PREFIX = 9


class Prober:
    def __init__(self, recipe: Recipe, tokenizer: "PolicyTokenizer") -> None:
        self._recipe = recipe
        self._tokens = tokenizer.encode([_TEXT])[0][:_TOKENS]
        self._prefixes = list(range(min(_FIRST_PREFIX, len(self._tokens)), len(self._tokens) + 1))

    async def measure(self, learner: LearnerProcess) -> pb.Probe:
        result = await learner.probe(np.array(self._tokens, np.int32), self._prefixes)
        return pb.Probe(
            token_ids=self._tokens,
            prefix_lengths=self._prefixes,
            top_logprobs=result.top_logprobs,
            float32=result.float32,
            tolerance=self._recipe.train.max_probe_gap,
        )
