"""Accumulates gradients round by round, and updates the adapter once the whole update is known."""

import math
from collections import defaultdict
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from judgeloop_trainer.learner.losses import LossInputs, token_losses
from judgeloop_trainer.learner.messages import (
    Adapter,
    Bundle,
    Completion,
    LearnerSettings,
    Logprobs,
    ProbeResult,
    Round,
    Tokens,
    Update,
)
from judgeloop_trainer.learner.packing import PackedRow, pack
from judgeloop_trainer.learner.policy import Policy

OPTIMIZER_FILE = "optimizer.safetensors"


class Learner:
    def __init__(self, settings: LearnerSettings) -> None:
        self.settings = settings
        self.policy = Policy(settings.policy)
        self.parameters = self.policy.lora.parameters
        self._optimizer = torch.optim.AdamW(
            self.parameters.values(),
            weight_decay=settings.weight_decay,
            fused=self.policy.device.type in ("cuda", "cpu"),
        )
        self._reference = [p.detach().clone() for p in self.parameters.values() if settings.loss.kl_coef]
        self._sums: defaultdict[str, float] = defaultdict(float)

    def sharing_obstacle(self) -> str | None:
        return self.policy.obstacle

    def accumulate(self, bundles: Round) -> None:
        """Add the round's gradient. It is a sum, so the split into rounds does not matter."""
        for row in self.policy.rows(bundles):
            inputs = self._loss_inputs(row)
            losses, measures = token_losses(inputs, self.settings.loss)
            weights = losses.new_tensor([completion.weight for completion in row.completions])
            loss = (losses * weights.repeat_interleave(inputs.lengths)).sum()
            loss.backward()
            self._sums["tokens"] += len(losses)
            for name, values in (measures | {"loss": loss}).items():
                self._sums[name] += values.sum().item()

    def update(self, denominator: float, learning_rate: float) -> Update:
        """Divide the accumulated gradient, clip it and step. Without signal, the weights are left alone."""
        sums, self._sums = self._sums, defaultdict(float)
        if not sums:
            return Update()
        torch._foreach_div_([p.grad for p in self.parameters.values() if p.grad is not None], denominator)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self.settings.max_grad_norm).item()
        applied = 0 < norm < math.inf
        if applied:
            self._optimizer.param_groups[0]["lr"] = learning_rate
            self._optimizer.step()
        self._optimizer.zero_grad()
        loss, tokens = sums.pop("loss"), sums.pop("tokens")
        return Update(
            applied=applied,
            non_finite=not math.isfinite(norm),
            loss=_finite(loss / denominator),
            grad_norm=_finite(norm),
            tokens=round(tokens),
            token_means={name: _finite(total / tokens) for name, total in sums.items()},
        )

    @torch.no_grad()
    def score(self, bundles: Round) -> list[Logprobs]:
        """Each completion's logprobs under the present weights."""
        scores: list[Logprobs] = []
        for row in self.policy.rows(bundles):
            lengths = [len(completion.tokens) for completion in row.completions]
            scores += [part.numpy() for part in self.policy.logprobs(row)[0].cpu().split(lengths)]
        return scores

    def export(self) -> Adapter:
        """The adapter for an engine, which would cast it to the model's format anyway."""
        return self.policy.lora.export(self.policy.model.dtype)

    @torch.no_grad()
    def probe(self, tokens: Tokens, prefix_lengths: list[int]) -> ProbeResult:
        row = pack([Bundle(tokens, [Completion(tokens[:1], np.zeros(1, np.float32), 0)])], self.policy.device)
        top = self.policy.top_logprobs(row, [length - 1 for length in prefix_lengths])
        return ProbeResult(top.tolist(), float32=self.policy.model.dtype == torch.float32)

    def save_adapter(self, folder: Path) -> None:
        self.policy.lora.save(folder)

    def save(self, folder: Path) -> None:
        self.save_adapter(folder)
        moments = {
            f"{name}/{key}": tensor.cpu()
            for name, parameter in self.parameters.items()
            for key, tensor in self._optimizer.state.get(parameter, {}).items()
        }
        (folder / OPTIMIZER_FILE).write_bytes(safetensors.torch.save(moments))

    def load(self, folder: Path) -> None:
        self.policy.lora.load(folder)
        places = {name: place for place, name in enumerate(self.parameters)}
        state: dict[int, dict[str, Tensor]] = {}
        for stored_name, tensor in safetensors.torch.load_file(folder / OPTIMIZER_FILE).items():
            name, _, key = stored_name.rpartition("/")
            state.setdefault(places[name], {})[key] = tensor
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": state})

    def _loss_inputs(self, row: PackedRow) -> LossInputs:
        reference = self._reference_logprobs(row) if self._reference else None
        logprobs, entropies = self.policy.logprobs(row, train_entropy=bool(self.settings.loss.entropy_coef))
        completions = row.completions
        lengths = torch.tensor([len(completion.tokens) for completion in completions], device=logprobs.device)
        old = [completion.old_logprobs for completion in completions if completion.old_logprobs is not None]
        return LossInputs(
            logprobs=logprobs,
            old_logprobs=logprobs.new_tensor(np.concatenate(old)) if old else logprobs.detach(),
            sampler_logprobs=logprobs.new_tensor(np.concatenate([c.sampler_logprobs for c in completions])),
            advantages=logprobs.new_tensor([c.advantage for c in completions]).repeat_interleave(lengths),
            entropies=entropies,
            lengths=lengths,
            reference_logprobs=reference,
        )

    @torch.no_grad()
    def _reference_logprobs(self, row: PackedRow) -> Tensor:
        """Under the adapter that the run began with."""
        self._swap_reference()
        try:
            return self.policy.logprobs(row)[0]
        finally:
            self._swap_reference()

    def _swap_reference(self) -> None:
        for parameter, other in zip(self.parameters.values(), self._reference, strict=True):
            parameter.data, other.data = other.data, parameter.data


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
