"""The policy is the model under training. It turns a micro-batch into the logprobs of its sampled tokens."""

import gc
import logging
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils.checkpoint import checkpoint

from judgeloop_common.errors import InputError
from judgeloop_common.model.activations import LOGITS_PER_CHUNK, Activations, working_weight_bytes
from judgeloop_common.model.pretrained import (
    language_model,
    load_causal_lm,
    pick_device,
    pick_dtype,
    use_attention,
    why_prompts_cannot_be_shared,
    without_head,
)
from judgeloop_common.model.recurrence import accept_recurrence
from judgeloop_common.model.vision import load_vision
from judgeloop_store.tokens import Tokens
from judgeloop_trainer.algorithm.batch import Completion, MicroBatch, PromptGroup
from judgeloop_trainer.learner import distributed
from judgeloop_trainer.learner.attention import SHARED_PROMPTS, Attend, segmented_sdpa
from judgeloop_trainer.learner.fitting import Planner, free_bytes
from judgeloop_trainer.learner.full import FullTuning
from judgeloop_trainer.learner.images import ModelInputs
from judgeloop_trainer.learner.loading import Shards, can_read_shards, reading_shards, take_shards
from judgeloop_trainer.learner.logprobs import chunked_logprobs
from judgeloop_trainer.learner.lora import LoraTuning
from judgeloop_trainer.learner.messages import PolicySettings
from judgeloop_trainer.learner.packing import PackedRow, pack, row_indices
from judgeloop_trainer.learner.recurrence import RowRecurrence
from judgeloop_trainer.learner.sharding import FsdpRoot, decoder_layers, shard
from judgeloop_trainer.learner.varlen import unsupported_reason, varlen_attention

log = logging.getLogger(__name__)

_VARLEN_DEVICES = ("cuda",)
"""The device types for which torch has FlashAttention's variable-length kernel."""

DUMMY_COMPLETION = Completion(np.zeros(1, np.int32), np.zeros(1, np.float32), advantage=0, weight=0)
"""A rank computes this dummy completion while it has no work and the others have, since FSDP needs all."""
_DUMMY_BATCH = [PromptGroup(DUMMY_COMPLETION.tokens, [DUMMY_COMPLETION])]


class Policy:
    """One rank's copy or shard of the model, with its LoRA adapter or its trainable full weights.

    `rows` packs a micro-batch, and `logprobs` runs the model over one such row. A group's completions share
    their prompt's computation, unless `unshared_reason` says why this model cannot do that.
    `parameters` holds the trained weights by name, and `tuning` writes, saves and loads them. A frozen policy
    has neither.
    """

    def __init__(self, settings: PolicySettings) -> None:
        self.settings = settings
        self.device = pick_device(settings.device)
        self.dtype = pick_dtype(settings.dtype, self.device)
        if self.device.type == "cuda":
            torch.cuda.set_per_process_memory_fraction(float(settings.gpu_memory_share), self.device.index)
        is_full, ranks, width = settings.tuning == "full", distributed.world_size(), self.dtype.itemsize
        reads_shards = ranks > 1 and can_read_shards(settings)
        with nullcontext() if reads_shards else distributed.taking_turns():
            self.model, shards = self._load(reads_shards)
            self._config = self.model.config.get_text_config()
            if settings.tuning != "frozen":
                self.tuning = (
                    FullTuning(self.model, self.dtype) if is_full else LoraTuning(self.model, settings)
                )
            self._root = FsdpRoot(self.model)
            if ranks > 1:
                shard(self._root, self.device, self.dtype, shards)
        self._verify_head()
        self.parameters = {name: each for name, each in self.model.named_parameters() if each.requires_grad}
        budget = LOGITS_PER_CHUNK.get(self.device.type, LOGITS_PER_CHUNK["other"])
        self.chunk_tokens = max(1, budget // self._config.vocab_size)
        self._inputs = ModelInputs(self.model, load_vision(settings.model, settings.trust_remote_code))
        self.unshared_reason = why_prompts_cannot_be_shared(self.model)
        self.attention = segmented_sdpa
        self._is_recurrent = accept_recurrence(language_model(self.model))
        if self.unshared_reason is None:
            use_attention(self.model, SHARED_PROMPTS)
            if self.device.type in _VARLEN_DEVICES and self.dtype == torch.bfloat16:
                self.try_variable_length_kernel()
        self._checkpointing = False
        self._planner = Planner(
            Activations.of(self._config, width, full=is_full, ranks=ranks),
            settings.activation_checkpointing if self._allow_checkpointing() else False,
            trusts_size=settings.micro_batch_tokens is not None,
        )
        self._working_bytes = working_weight_bytes(
            self._config, self.model.num_parameters(), width, full=is_full, ranks=ranks
        )

    def try_variable_length_kernel(self) -> None:
        """Switch to FlashAttention's variable-length kernel, if it proves to work for this model here."""

        def forward(row: PackedRow, attend: Attend) -> object:
            return self._root(partial(self._shared_forward, row, attend))

        if reason := unsupported_reason(forward, self.device):
            log.warning("Attention takes a call for each sample, since FlashAttention failed: %s", reason)
        else:
            self.attention = varlen_attention

    def rows(self, groups: MicroBatch) -> Iterator[PackedRow]:
        """Pack a micro-batch as rows that fit the memory, or as one for each completion if it cannot share.

        Dummy rows follow, until this rank has as many as any other: FSDP hangs unless all make equal passes.
        """
        to_come = sum(
            distributed.local_shard(each).nbytes for each in self.parameters.values() if each.grad is None
        )
        plan = self._planner.plan(
            groups,
            free_bytes(self.device, self.settings.gpu_memory_share, self._working_bytes + to_come),
            shares_prompts=self.unshared_reason is None,
            training=torch.is_grad_enabled(),
        )
        rows = [pack(content, self.device) for content in plan.passes]
        own_passes = [len(row.sequences) if self.unshared_reason else 1 for row in rows]
        for number, passes in enumerate(zip_longest(*distributed.all_gather_object(own_passes), fillvalue=1)):
            row = rows[number] if number < len(rows) else pack(_DUMMY_BATCH, self.device)
            missing = max(passes) - len(row.sequences) if self.unshared_reason else 0
            yield replace(row, checkpointing=plan.checkpointing, dummy_passes=missing)

    def try_rows(self, groups: MicroBatch, work: Callable[[PackedRow], None]) -> bool:
        """Do `work` on each of the `rows`, and return True unless any rank runs out of memory.

        After False, which all ranks return, the gradients are spoiled, and that rank's rows will be smaller.
        `work` must make no collectives but those of this policy's passes.
        """
        for row in self.rows(groups):
            ran_out = self._runs_out(row, work)
            hopeless = row.input_ids.numel() if ran_out and not self._planner.shrink_below(row) else 0
            anyone_ran_out, tokens = map(
                max, zip(*distributed.all_gather_object((ran_out, hopeless)), strict=True)
            )
            if tokens:
                raise _sample_does_not_fit(tokens, self.settings)
            if anyone_ran_out:
                return False
        return True

    def logprobs(self, row: PackedRow, *, train_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Return the logprobs of the row's targets and the entropies there, both as (targets,).

        The logprobs are those that the engine would give: after the sampling temperature and top-p.
        """
        logprobs, entropies = self._root(
            lambda: chunked_logprobs(
                self._hidden(row)[row.predictors],
                partial(self._logits, temperature=self.settings.temperature),
                row.targets,
                top_p=self.settings.top_p,
                chunk_tokens=self.chunk_tokens,
                train_entropy=train_entropy,
                train_head=self.settings.tuning == "full",
            )
        )
        return logprobs, entropies

    def top_logprobs(self, tokens: Tokens, after: list[int]) -> Tensor:
        """Return the likeliest next token's logprob after each index in `after`, as (len(after),).

        They are at temperature 1, for the probe that compares the engine with the learner.
        """
        row = pack([PromptGroup(tokens, [DUMMY_COMPLETION])], self.device)
        logits: Tensor = self._root(lambda: self._logits(self._hidden(row)[after]))
        return logits.log_softmax(-1).amax(-1)

    def _runs_out(self, row: PackedRow, work: Callable[[PackedRow], None]) -> bool:
        """Do `work` on the row, and return whether memory ran out. Either way, end in step with all ranks."""
        self._root.lockstep.begin_pass()
        try:
            work(row)
            return False
        except torch.OutOfMemoryError:
            log.warning("A pass of %d tokens ran out of memory. Trying smaller ones.", row.input_ids.numel())
        gc.collect()  # only now is the error gone, whose frames held the activations
        if isinstance(self._root, FSDPModule):
            self._root.reset_iter_state()
            passes = row.dummy_passes + len(row.sequences)
            with self._root.lockstep.catching_up():
                work(replace(pack(_DUMMY_BATCH, self.device), dummy_passes=passes - 1))
        return True

    def _hidden(self, row: PackedRow) -> Tensor:
        """Return the last hidden state of each token of the row, as (tokens, hidden size)."""
        self._checkpointing = row.checkpointing
        if self.unshared_reason is None:
            return self._shared_forward(row, self.attention(row.layout, self.device))
        return self._unshared_forward(row)

    def _unshared_forward(self, row: PackedRow) -> Tensor:
        """Return (tokens, hidden size) from a pass for each sequence, with the model's own attention."""
        sequences = [
            torch.from_numpy(row_indices(row.layout, path)).to(self.device) for path in row.sequences
        ]
        dummy_ids = torch.zeros_like(row.input_ids[:, :1])
        with self._autocast():
            passes = [
                self._forward(**self._inputs.of_sequence(row.input_ids[:, indices], images))
                for indices, images in zip(sequences, row.images, strict=True)
            ]
            dummies = [self._forward(input_ids=dummy_ids) for _ in range(row.dummy_passes)]
        hidden = passes[0].new_zeros(row.input_ids.shape[1], passes[0].shape[1])
        for indices, states in zip(sequences, passes, strict=True):
            hidden = hidden.index_copy(0, indices, states)
        for dummy in dummies:  # their backward passes must happen too
            hidden = hidden + 0 * dummy
        return hidden

    def _shared_forward(self, row: PackedRow, attend: Attend) -> Tensor:
        """Return (tokens, hidden size) from one pass over the row, in which `attend` shares prefixes."""
        recurrence = {"recurrence": RowRecurrence(row.layout, self.device)} if self._is_recurrent else {}
        with self._autocast():
            return self._forward(attend=attend, **recurrence, **self._inputs.of_row(row))

    def _forward(self, **inputs: object) -> Tensor:
        """Run the model without its output layer on a batch of one, and return (tokens, hidden size)."""
        hidden: Tensor = without_head(self.model)(use_cache=False, **inputs)[0]
        return hidden[0]

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)

    def _logits(self, hidden: Tensor, temperature: float = 1) -> Tensor:
        """Turn `hidden` (..., hidden size) into the model's logits (..., vocabulary), in float32."""
        head = self.model.get_output_embeddings()
        with self._autocast():
            logits: Tensor = head(hidden.to(head.weight.dtype)).float()
        multiplier = getattr(self._config, "logit_scale", None) or 1
        scale = multiplier / getattr(self._config, "logits_scaling", 1)
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits, scale = torch.tanh(logits * (scale / cap)), cap
        return logits if scale == temperature else logits * (scale / temperature)

    @torch.no_grad()
    def _verify_head(self) -> None:
        """Prove that `_logits` equals the end of the model's own forward pass, which chunking bypasses."""
        tokens = torch.arange(4, device=self.device)[None]
        with self._autocast():
            expected = self._root(lambda: self.model(input_ids=tokens, use_cache=False).logits[0].float())
            found = self._root(lambda: self._logits(self._forward(input_ids=tokens)))
        tolerance = 1e-4 if self.dtype == torch.float32 else 3e-2
        if found.shape != expected.shape or (found - expected).norm() > tolerance * expected.norm():
            raise InputError(
                f"Cannot train {self.settings.model}: its architecture ({self._config.model_type}) "
                "transforms the logits in a way that the learner does not know."
            )

    def _allow_checkpointing(self) -> bool:
        """Have each layer checkpoint its activations when a row asks. Return whether there are layers."""

        # transformers' own switch works only in training mode, which would also turn dropout on.
        def forward(own: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
            if self._checkpointing:
                return checkpoint(own, *inputs, use_reentrant=False, **options)
            return own(*inputs, **options)

        layers = decoder_layers(self.model)
        if self.settings.activation_checkpointing and not layers:
            raise InputError(f"train.activation_checkpointing: {self.settings.model} does not support it.")
        for layer in layers:
            layer.forward = partial(forward, layer.forward)
        return bool(layers)

    def _load(self, reads_shards: bool) -> tuple[Any, Shards]:
        """Load the frozen model. One that is read whole to be sharded starts in main memory."""
        settings = self.settings
        in_main_memory = distributed.world_size() > 1 and not reads_shards and not settings.quantization
        with reading_shards(distributed.mesh(self.device)) if reads_shards else nullcontext():
            model = load_causal_lm(
                settings.model,
                dtype="float32" if settings.tuning == "full" else str(self.dtype).removeprefix("torch."),
                device="cpu" if in_main_memory else settings.device,
                trust_remote_code=settings.trust_remote_code,
                quantization=settings.quantization,
            )
        return model, take_shards(model)


def _sample_does_not_fit(tokens: int, settings: PolicySettings) -> InputError:
    advice = (
        "Remove train.activation_checkpointing=false, shorten"
        if settings.activation_checkpointing is False
        else "Shorten"
    )
    return InputError(
        f"The learner ran out of GPU memory on a single sample of {tokens:,} tokens. "
        f"{advice} the prompts or answers, or give it more ranks or a larger train.gpu_memory_share."
    )
