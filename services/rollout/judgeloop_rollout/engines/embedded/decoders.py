"""Two ways to give every group in the engine its next tokens. Both read a group's prompt once."""

import inspect
from typing import Any

import torch

from judgeloop_common.cpu_linear import speed_up_on_cpu
from judgeloop_rollout.engines.embedded.group import Group
from judgeloop_rollout.engines.embedded.lora import LoraHooks
from judgeloop_rollout.engines.embedded.shared_cache import SHARED_CACHE, SharedCache


class BatchedDecoder:
    """All groups in one forward pass over one row without padding: new prompts, and one token a sample."""

    def __init__(self, model: Any, hooks: LoraHooks) -> None:
        model.set_attn_implementation(SHARED_CACHE)
        speed_up_on_cpu(model, inference_only=True)
        self._model = model
        self._hooks = hooks

    def step(self, groups: list[Group]) -> None:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[range] = []
        segments = []
        for group in groups:
            inputs, start = group.next_inputs(), len(tokens)
            tokens += inputs
            if group.generated:
                positions += [len(group.request.prompt_ids) + group.generated - 1] * len(inputs)
                wanted.append(range(start, len(tokens)))
            else:
                group.cache = SharedCache(group.request.max_new_tokens)
                positions += range(len(inputs))
                wanted.append(range(len(tokens) - 1, len(tokens)))
            group.cache.length = group.generated
            segments.append((group.cache, len(inputs)))

        device = self._model.device
        self._hooks.select(
            [(group.lora, length) for group, (_, length) in zip(groups, segments, strict=True)]
        )
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=torch.tensor([positions], device=device),
            logits_to_keep=torch.tensor([place for places in wanted for place in places], device=device),
            use_cache=False,
            segments=segments,
        ).logits[0]
        for group, own_logits in zip(groups, logits.split([len(places) for places in wanted]), strict=True):
            going_on = group.advance(own_logits)
            if 0 < len(going_on) < len(own_logits):
                group.cache.keep(going_on)


class PlainDecoder:
    """For models that cannot share: a pass for each group, with the model's own cache copied per sample."""

    def __init__(self, model: Any, hooks: LoraHooks) -> None:
        self._model = model
        self._hooks = hooks
        takes = inspect.signature(model.forward).parameters
        self._cache_name = next(
            name for name in ("cache", "past_key_values", "cache_params") if name in takes
        )
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in takes else {}

    def step(self, groups: list[Group]) -> None:
        for group in groups:
            inputs = torch.tensor(group.next_inputs(), device=self._model.device)
            decoding = group.generated > 0
            self._hooks.select([(group.lora, len(inputs))])
            output = self._model(
                input_ids=inputs[:, None] if decoding else inputs[None],
                use_cache=True,
                **{self._cache_name: group.cache},
                **self._last_only,
            )
            group.cache = getattr(output, self._cache_name)
            going_on = group.advance(output.logits[:, -1])
            if going_on and not (decoding and len(going_on) == len(inputs)):
                group.cache.reorder_cache(inputs.new_tensor(going_on if decoding else [0] * len(going_on)))
