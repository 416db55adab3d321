"""The model under training: from a round to the logprobs of its sampled tokens."""

import logging
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from judgeloop_common.errors import InputError
from judgeloop_common.pretrained import load_causal_lm, pick_device, sharing_obstacle
from judgeloop_trainer.learner.attention import SHARED_PROMPTS, Attend, piece_by_piece
from judgeloop_trainer.learner.logprobs import chunked_logprobs
from judgeloop_trainer.learner.lora import Lora
from judgeloop_trainer.learner.messages import Bundle, PolicySettings, Round
from judgeloop_trainer.learner.packing import PackedRow, pack, places
from judgeloop_trainer.learner.varlen import all_at_once, kernel_obstacle

log = logging.getLogger(__name__)

_LOGITS_PER_CHUNK = {"cuda": 2**27, "other": 2**23}


class Policy:
    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(float(settings.gpu_memory_share), self.device.index)
        self.model = load_causal_lm(
            settings.model,
            dtype=settings.dtype,
            device=settings.device,
            trust_remote_code=settings.trust_remote_code,
        )
        self._config = self.model.config.get_text_config()
        budget = _LOGITS_PER_CHUNK.get(self.device.type, _LOGITS_PER_CHUNK["other"])
        self.chunk_tokens = max(1, budget // self._config.vocab_size)
        self._verify_head()
        self.obstacle = sharing_obstacle(self.model)
        self.attention = piece_by_piece
        if self.obstacle is None:
            self.model.set_attn_implementation(SHARED_PROMPTS)
            if self.device.type == "cuda" and self.model.dtype == torch.bfloat16:
                self.try_variable_length_kernel()
        if settings.activation_checkpointing:
            self._checkpoint_activations()
        self.lora = Lora(self.model, settings)

    def try_variable_length_kernel(self) -> None:
        if obstacle := kernel_obstacle(self._shared_forward, self.device):
            log.warning("Attention takes a call for each sample, since FlashAttention failed: %s", obstacle)
        else:
            self.attention = all_at_once

    def rows(self, bundles: Round) -> Iterator[PackedRow]:
        """One row for the round, or one for each completion if the model cannot share prompts."""
        if self.obstacle is None:
            yield pack(bundles, self.device)
            return
        for bundle in bundles:
            for completion in bundle.completions:
                yield pack([Bundle(bundle.prompt, [completion])], self.device)

    def logprobs(self, row: PackedRow, *, train_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """The logprobs of the row's targets as the sampler would give them, and the entropies."""
        return chunked_logprobs(
            self._hidden(row)[row.predictors],
            partial(self._logits, temperature=self.settings.temperature),
            row.targets,
            top_p=self.settings.top_p,
            chunk_tokens=self.chunk_tokens,
            train_entropy=train_entropy,
        )

    def top_logprobs(self, row: PackedRow, after: list[int]) -> Tensor:
        """The likeliest next token's logprob after these places of the row, at temperature 1."""
        return self._logits(self._hidden(row)[after]).log_softmax(-1).amax(-1)

    def _hidden(self, row: PackedRow) -> Tensor:
        if self.obstacle is None:
            return self._shared_forward(row, self.attention(row.layout, self.device))
        sequences = [torch.from_numpy(places(row.layout, path)).to(self.device) for path in row.sequences]
        passes = [self._forward(row.input_ids[:, each]) for each in sequences]
        hidden = passes[0].new_zeros(row.input_ids.shape[1], passes[0].shape[1])
        for each, states in zip(sequences, passes, strict=True):
            hidden = hidden.index_copy(0, each, states)
        return hidden

    def _shared_forward(self, row: PackedRow, attend: Attend) -> Tensor:
        return self._forward(row.input_ids, attend=attend, position_ids=row.position_ids)

    def _forward(self, input_ids: Tensor, **packed: object) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.model.dtype == torch.bfloat16):
            hidden: Tensor = self.model.base_model(input_ids=input_ids, use_cache=False, **packed)[0]
        return hidden[0]

    def _logits(self, hidden: Tensor, temperature: float = 1) -> Tensor:
        logits: Tensor = self.model.get_output_embeddings()(hidden.to(self.model.dtype)).float()
        scale = (getattr(self._config, "logit_scale", None) or 1) / getattr(self._config, "logits_scaling", 1)
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits, scale = torch.tanh(logits * (scale / cap)), cap
        return logits if scale == temperature else logits * (scale / temperature)

    @torch.no_grad()
    def _verify_head(self) -> None:
        """Chunking bypasses the end of the model's forward pass, so prove that nothing was there."""
        tokens = torch.arange(4, device=self.device)[None]
        expected = self.model(input_ids=tokens, use_cache=False).logits.float()
        found = self._logits(self.model.base_model(input_ids=tokens, use_cache=False)[0])
        tolerance = 1e-4 if self.model.dtype == torch.float32 else 3e-2
        if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
            raise InputError(
                f"Cannot train {self.settings.model}: its architecture ({self._config.model_type}) "
                "transforms the logits in a way that the learner does not know."
            )

    def _checkpoint_activations(self) -> None:
        # transformers' own switch works only in training mode, which would also turn dropout on.
        layers = [module for module in self.model.modules() if isinstance(module, GradientCheckpointingLayer)]
        if not layers:
            raise InputError(f"train.activation_checkpointing: {self.settings.model} does not support it.")
        for layer in layers:
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
