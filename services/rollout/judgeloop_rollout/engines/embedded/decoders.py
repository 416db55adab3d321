"""A decoder gives every group in the engine its next tokens. Both kinds read a group's prompt only once."""

import inspect
from typing import Any

import torch
from torch import Tensor

from judgeloop_common.model.cpu_linear import speed_up_on_cpu
from judgeloop_common.model.image_encoder import EncodedImage, ImageEncoder, image_arguments, position_ids
from judgeloop_common.model.pretrained import language_model, use_attention
from judgeloop_common.model.recurrence import accept_recurrence
from judgeloop_rollout.engines.embedded.group import DecodingGroup
from judgeloop_rollout.engines.embedded.lora import LoraHooks
from judgeloop_rollout.engines.embedded.shared_cache import SHARED_CACHE, CachedRecurrence, SharedCache


class BatchedDecoder:
    """Steps all groups in one forward pass, over one packed row without padding.

    Each group is a segment of the row: its prompt if it is new, and otherwise one token for each sample.
    """

    def __init__(self, model: Any, hooks: LoraHooks, encoder: ImageEncoder | None = None) -> None:
        use_attention(model, SHARED_CACHE)
        speed_up_on_cpu(model, inference_only=True)
        self._is_recurrent = accept_recurrence(language_model(model))
        self._model = model
        self._hooks = hooks
        self._encoder = encoder

    def step(self, groups: list[DecodingGroup]) -> None:
        tokens: list[int] = []
        positions: list[Tensor] = []  # (axes, tokens) for each group
        images: list[tuple[Tensor, EncodedImage]] = []
        logit_indices: list[range] = []  # for each group, the row's tokens that predict a next one
        segments: list[tuple[SharedCache, int]] = []
        for group in groups:
            own_tokens, own_positions, own_images = group.next_inputs(self._encoder)
            start = len(tokens)
            tokens += own_tokens
            positions.append(own_positions)
            images += [(start + indices, image) for indices, image in own_images]
            if group.generated:
                logit_indices.append(range(start, len(tokens)))
            else:
                group.cache = SharedCache(group.request.max_new_tokens)
                logit_indices.append(range(len(tokens) - 1, len(tokens)))
            group.cache.length = group.generated
            segments.append((group.cache, len(own_tokens)))

        device = self._model.device
        axes = max(map(len, positions))
        row_positions = torch.cat([each.expand(axes, -1) for each in positions], 1)  # (axes, tokens)
        self._hooks.select(
            [(group.lora, length) for group, (_, length) in zip(groups, segments, strict=True)]
        )
        logits = self._model(
            input_ids=torch.tensor([tokens], device=device),
            position_ids=position_ids(row_positions).to(device),
            logits_to_keep=torch.tensor([index for own in logit_indices for index in own], device=device),
            use_cache=False,
            segments=segments,
            **({"recurrence": CachedRecurrence(segments)} if self._is_recurrent else {}),
            **image_arguments(images),
        ).logits[0]  # (kept tokens, vocabulary)
        logits_by_group = logits.split([len(own) for own in logit_indices])
        for group, own_logits in zip(groups, logits_by_group, strict=True):
            continuing = group.advance(own_logits)
            if 0 < len(continuing) < len(own_logits):
                group.cache.keep(continuing)


class PlainDecoder:
    """Steps each group in a pass of its own, for models that cannot share a prompt's cache.

    It uses the model's own cache, which is copied for each sample once the prompt has been read.
    """

    def __init__(self, model: Any, hooks: LoraHooks, encoder: ImageEncoder | None = None) -> None:
        self._model = model
        self._hooks = hooks
        self._encoder = encoder
        parameters = inspect.signature(model.forward).parameters
        self._cache_name = next(
            name for name in ("cache", "past_key_values", "cache_params") if name in parameters
        )
        self._last_only = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}

    def step(self, groups: list[DecodingGroup]) -> None:
        for group in groups:
            self._step_group(group)

    def _step_group(self, group: DecodingGroup) -> None:
        token_ids, positions, images = group.next_inputs(self._encoder)
        tokens = torch.tensor(token_ids, device=self._model.device)
        is_prefill = group.generated == 0
        image_inputs = image_arguments(images)
        if group.request.images:  # otherwise the model counts for itself, and some take no positions
            batch_positions = position_ids(positions) if is_prefill else positions.T
            image_inputs["position_ids"] = batch_positions.to(tokens.device)
        self._hooks.select([(group.lora, len(tokens))])
        output = self._model(
            input_ids=tokens[None] if is_prefill else tokens[:, None],  # (1, prompt tokens) or (samples, 1)
            use_cache=True,
            **{self._cache_name: group.cache},
            **self._last_only,
            **image_inputs,
        )
        group.cache = getattr(output, self._cache_name)
        continuing = group.advance(output.logits[:, -1])
        if continuing and is_prefill:  # each sample gets a copy of the prompt's cache
            group.cache.reorder_cache(tokens.new_tensor([0] * len(continuing)))
        elif 0 < len(continuing) < len(tokens):
            group.cache.reorder_cache(tokens.new_tensor(continuing))
