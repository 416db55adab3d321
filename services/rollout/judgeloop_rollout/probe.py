"""The probe checks that the engine computes what the learner does, before a policy gets any work.

The learner scores some prefixes of a fixed text, and sends the logprobs along with the policy.
"""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from judgeloop_common.errors import InputError
from judgeloop_common.v1 import rollout_pb2 as pb
from judgeloop_rollout.engines import Engine, GroupRequest

# In 16 bits vLLM and transformers differ by about 0.03. In float32 the room is for TF32 kernels.
_FLOAT32_GAP, _HALF_GAP = 0.01, 0.15
_MAX_PREFIXES = 64
_CLEAR_MOVE = 0.4
"""The learner's logprobs have clearly moved once they differ by this share of the tolerance."""
_LEAST_FOLLOWING = 0.2
"""The engine's must then have moved by at least this share of that."""


async def top_logprobs(engine: Engine, prompts: Sequence[list[int]], adapter: str | None) -> list[float]:
    """Return the likeliest next token's logprob after each prompt, by the same path as any sample."""

    async def ask(prompt: list[int]) -> float:
        one_greedy_token = GroupRequest(
            prompt, [0], max_new_tokens=1, temperature=0, top_p=1, stop_token_ids=frozenset(), urgent=True
        )
        (sample,) = [sample async for sample in engine.generate(one_greedy_token, adapter)]
        return sample.logprobs[0]

    return await asyncio.gather(*map(ask, prompts))


@dataclass(frozen=True)
class _Reading:
    """Both sides' logprobs under one policy."""

    prompts: list[list[int]]
    learner: list[float]
    engine: list[float]


class Prober:
    """Probes the policies of one replica.

    In 16 bits an engine that ignores its policy can stay within rounding of the learner for a long time. So
    the prober also remembers an earlier reading: when the learner has moved on from it, the engine must have.
    """

    def __init__(self) -> None:
        self._earlier: _Reading | None = None

    async def require_agreement(self, engine: Engine, probe: pb.Probe, adapter: str | None) -> None:
        """Raise `InputError` unless the engine's logprobs are near the probe's, and move as they do."""
        prompts = _prompts(probe, engine.context_length)
        now = _Reading(prompts, list(probe.top_logprobs), await top_logprobs(engine, prompts, adapter))
        tolerance = probe.tolerance or (_FLOAT32_GAP if probe.float32 and engine.float32 else _HALF_GAP)
        gap = fmean(_differences(now.engine, now.learner))
        if not gap <= tolerance:
            raise InputError(
                f"The engine and the learner disagree about the same policy: their logprobs differ by "
                f"{gap:.3g}, and rounding explains {tolerance:g}. See that both load the same model and "
                "revision. For a quantised engine, raise train.max_probe_gap."
            )
        self._require_following(now, tolerance)

    def _require_following(self, now: _Reading, tolerance: float) -> None:
        earlier = self._earlier
        if earlier and earlier.prompts == now.prompts:
            # Rounding can send one token to another expert on one side alone. With the learner's median and
            # the engine's mean, such an outlier never counts against the engine.
            learner_moved = median(_differences(now.learner, earlier.learner))
            engine_moved = fmean(_differences(now.engine, earlier.engine))
            if learner_moved < _CLEAR_MOVE * tolerance:
                return  # the earlier reading stays, so that small moves add up
            if engine_moved < _LEAST_FOLLOWING * learner_moved:
                raise InputError(
                    f"The engine does not apply new policies: training has moved the learner's logprobs by "
                    f"{learner_moved:.3g}, and the engine's by {engine_moved:.3g}. "
                    "See this service's log for weights or layers that the engine left out."
                )
        self._earlier = now


def _prompts(probe: pb.Probe, context_length: int) -> list[list[int]]:
    lengths = probe.prefix_lengths
    longest = min(len(probe.token_ids), context_length - 1)
    count_fits = 0 < len(lengths) <= _MAX_PREFIXES and len(lengths) == len(probe.top_logprobs)
    if not (count_fits and all(0 < length <= longest for length in lengths)):
        raise InputError(
            f"A probe needs 1 to {_MAX_PREFIXES} prefixes within its tokens, with a logprob each."
        )
    return [probe.token_ids[:length] for length in lengths]


def _differences(some: list[float], others: list[float]) -> list[float]:
    return [abs(one - other) for one, other in zip(some, others, strict=True)]
