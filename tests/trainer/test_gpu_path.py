"""What only a GPU uses. Without one, plain arithmetic is registered as the CPU's FlashAttention kernel, so
that all above it is real: the learner, and torch's `varlen_attn` with its checks and its backward pass."""

import numpy as np
import pytest
import torch

from judgeloop_trainer.algorithm.batch import PromptGroup
from judgeloop_trainer.learner import policy
from judgeloop_trainer.learner.attention import segmented_sdpa
from judgeloop_trainer.learner.varlen import varlen_attention
from tests.support.models import VOCAB_SIZE, save_tiny_model
from tests.support.reference import relative_error
from tests.trainer.test_learner import DEVICE, gradients, make_groups, make_learner, random_episode

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="the real kernel is here")


class Kernel:
    """As FlashAttention 2: heads share keys in runs, and a causal mask is aligned at the lower right."""

    def __init__(self):
        self.calls, self.aligned, self.error = 0, True, None

    def attend(self, query, key, value, *lengths, scale, window_size_left, window_size_right, **_):
        query_bounds, key_bounds, longest_query, longest_key = lengths
        assert query_bounds.dtype == key_bounds.dtype == torch.int32
        assert (query_bounds.diff().max(), key_bounds.diff().max()) == (longest_query, longest_key)
        assert window_size_right == 0 and all(states.stride(-1) == 1 for states in (query, key, value))
        key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        keys, values = (each.split(key_bounds.diff().tolist()) for each in (key, value))
        for q, k, v in zip(query.split(query_bounds.diff().tolist()), keys, values, strict=True):
            visible = torch.ones(len(q), len(k), dtype=torch.bool).tril((len(k) - len(q)) * self.aligned)
            if window_size_left >= 0:
                visible = visible.triu(len(k) - len(q) - window_size_left)
            scores = torch.einsum("qhd,khd->hqk", q, k) * scale
            yield q, k, v, scores.masked_fill(~visible, -torch.inf).softmax(-1)

    def forward(self, query, key, value, *lengths_and_mask, **options):
        if self.error:
            raise self.error
        self.calls += 1
        lengths = lengths_and_mask[:4]
        sequences = self.attend(query, key, value, *lengths, **options)
        output = torch.cat([torch.einsum("hqk,khd->qhd", weights, v) for _, _, v, weights in sequences])
        return output, *(torch.zeros(1) for _ in range(4))

    def backward(self, grad_output, query, key, value, _output, _sums, *lengths_and_mask, **options):
        lengths = lengths_and_mask[:4]
        sequences, parts = self.attend(query, key, value, *lengths, **options), []
        for (q, k, v, weights), own in zip(
            sequences, grad_output.split(lengths[0].diff().tolist()), strict=True
        ):
            grad_scores = torch.einsum("qhd,khd->hqk", own, v)
            grad_scores = (
                weights * (grad_scores - (grad_scores * weights).sum(-1, keepdim=True)) * options["scale"]
            )
            products = (
                ("hqk,khd->qhd", grad_scores, k),
                ("hqk,qhd->khd", grad_scores, q),
                ("hqk,qhd->khd", weights, own),
            )
            parts.append([torch.einsum(*product) for product in products])
        of_query, *others = map(torch.cat, zip(*parts, strict=True))
        return of_query, *(each.unflatten(1, (key.shape[1], -1)).sum(2) for each in others)


@pytest.fixture
def kernel():
    double = Kernel()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", double.forward, "CPU")
        library.impl("_flash_attention_backward", double.backward, "CPU")
        yield double


def groups_and_episodes():
    rng = np.random.default_rng(3)
    prompt = rng.integers(3, VOCAB_SIZE, 12, dtype=np.int32)
    return [*make_groups(), PromptGroup(prompt, [random_episode(rng, prompt)[0] for _ in range(8)])]


@on_cpu
@pytest.mark.parametrize(("architecture", "checkpointing"), [("gemma3_text", False), ("qwen3", True)])
def test_one_call_a_layer_gives_the_gradient_of_a_call_a_segment(
    kernel, architecture, checkpointing, tmp_path
):
    learner = make_learner(save_tiny_model(tmp_path, architecture), activation_checkpointing=checkpointing)
    lone = make_groups()[0]
    rounds = [groups_and_episodes(), [PromptGroup(lone.prompt, lone.completions[:1])]]
    expected = gradients(learner, rounds)
    learner.policy.try_variable_length_kernel()
    kernel.calls = 0
    assert relative_error(gradients(learner, rounds), expected) < 1e-4
    assert kernel.calls == len(rounds) * 2 * (1 + checkpointing)


def test_the_kernel_is_chosen_in_bfloat16_only_and_only_on_a_device_that_has_it(
    kernel, tiny_model, monkeypatch
):
    assert policy._VARLEN_DEVICES == ("cuda",)
    assert make_learner(tiny_model, dtype="bfloat16", device="cpu").policy.attention is segmented_sdpa

    monkeypatch.setattr(policy, "_VARLEN_DEVICES", ("cuda", "cpu"))  # the fixture has given the CPU one
    exact, learner = (make_learner(tiny_model, dtype=dtype) for dtype in ("float32", "bfloat16"))
    assert exact.policy.attention is segmented_sdpa
    assert learner.policy.attention is varlen_attention
    rounds = [groups_and_episodes()]
    assert relative_error(gradients(learner, rounds), gradients(exact, rounds)) < 0.1


@on_cpu
@pytest.mark.parametrize(
    ("fault", "said"),
    [({"aligned": False}, "it differs"), ({"error": RuntimeError("Ampere or newer")}, "Ampere or newer")],
)
def test_a_kernel_that_is_wrong_or_fails_is_not_used(kernel, tiny_model, caplog, fault, said):
    vars(kernel).update(fault)
    learner = make_learner(tiny_model)
    learner.policy.try_variable_length_kernel()
    assert learner.policy.attention is segmented_sdpa
    assert said in caplog.text
