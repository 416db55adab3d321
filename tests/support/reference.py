"""The plain way to compute a policy gradient, which the learner must equal and outrun.

Every sample has its own copy of the prompt in a right-padded batch, and transformers and PEFT do the rest.
Needs only torch, transformers and peft.
"""

from dataclasses import replace

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from judgeloop_store.tokens import Turn
from judgeloop_trainer.algorithm.batch import Completion, PromptGroup
from tests.support.models import VOCAB_SIZE


def load_reference(model, adapter=None, dtype=torch.float32, device="cpu"):
    config = AutoConfig.from_pretrained(model)
    sees = hasattr(config, "vision_config") and config.model_type != "llama4"  # which is loaded as text
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    base = auto.from_pretrained(model, dtype=dtype).to(device)
    return (PeftModel.from_pretrained(base, adapter, is_trainable=True) if adapter else base).eval()


def reference_logprobs(model, prompt, completions, temperature=1.0, top_p=1.0):
    """For each list of tokens, their logprobs after the prompt."""
    longest = max(map(len, completions))
    rows = [[*prompt, *tokens, *[0] * (longest - len(tokens))] for tokens in completions]
    ids = torch.tensor(np.array(rows), dtype=torch.long, device=model.device)
    # Padding is on the right, where no real token sees it, so there is no mask to slow attention down.
    logits = model(input_ids=ids, use_cache=False, logits_to_keep=longest + 1).logits[:, :-1].float()
    if temperature != 1:
        logits = logits / temperature
    targets = ids[:, len(prompt) :, None]
    if top_p < 1:
        probs, order = logits.softmax(-1).sort(descending=True)
        cut = torch.zeros_like(logits, dtype=torch.bool).scatter(-1, order, probs.cumsum(-1) - probs >= top_p)
        logits = logits.masked_fill(cut.scatter(-1, targets, False), -torch.inf)
    logprobs = logits.log_softmax(-1).gather(-1, targets)[..., 0]
    return [row[: len(tokens)] for row, tokens in zip(logprobs, completions, strict=True)]


def reference_backward(model, groups, **sampling):
    """Accumulate the gradient of CISPO's token sum, and return it by parameter name."""
    for prompt_group in groups:
        tokens = [completion.tokens for completion in prompt_group.completions]
        loss = 0
        all_logprobs = reference_logprobs(model, prompt_group.prompt, tokens, **sampling)
        for completion, logprobs in zip(prompt_group.completions, all_logprobs, strict=True):
            ratio = (logprobs.detach() - logprobs.new_tensor(completion.sampler_logprobs)).exp().clamp(max=5)
            loss = loss - (ratio * completion.advantage * logprobs).sum() * completion.weight
        loss.backward()
    return {
        name.removeprefix("base_model.model."): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }


def relative_error(found, expected):
    """Of two sets of tensors by name, as one vector each."""
    assert found.keys() == expected.keys()
    difference = torch.cat([(found[name] - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([tensor.flatten() for tensor in expected.values()]).norm()).item()


def random_group(rng, prompt_length, lengths, vocabulary):
    def tokens(length):
        return rng.integers(3, vocabulary, length, dtype=np.int32)

    def logprobs(length):
        return rng.normal(-np.log(vocabulary), 0.5, length).astype(np.float32)

    completions = [Completion(tokens(n), logprobs(n), advantage=float(rng.normal())) for n in lengths]
    return PromptGroup(tokens(prompt_length), completions)


def random_episode(rng, prompt, vocabulary=VOCAB_SIZE):
    """A completion of several turns, and each turn as a prompt_group of its own with its whole context."""
    sequence, turns, apart = prompt, [], []
    for turn in range(rng.integers(1, 5)):
        ends = [len(sequence), len(sequence) - 1, rng.integers(1, len(sequence) + 1)]
        keep = int(rng.choice(ends)) if turn else len(prompt)
        drawn = random_group(rng, rng.choice([0, 1, 6]), [rng.choice([1, 2, 9])], vocabulary)
        (reply,) = drawn.completions
        reply.advantage = apart[0].completions[0].advantage if apart else reply.advantage
        turns.append(Turn(keep, drawn.prompt, len(reply.tokens)))
        apart.append(PromptGroup(np.concatenate([sequence[:keep], drawn.prompt]), [reply]))
        sequence = np.concatenate([apart[-1].prompt, reply.tokens])
    tokens, logprobs = (
        np.concatenate([getattr(prompt_group.completions[0], name) for prompt_group in apart])
        for name in ("tokens", "sampler_logprobs")
    )
    return replace(reply, tokens=tokens, sampler_logprobs=logprobs, turns=turns), apart


def groups_and_their_turns():
    """Groups of unequal lengths and of episodes, and the same with each turn as a group of its own."""
    rng = np.random.default_rng(2)
    shapes = [(70, [1, 3, 50, 140]), (1, [5, 1]), (2, [9])]
    groups = [random_group(rng, prompt, lengths, VOCAB_SIZE) for prompt, lengths in shapes]
    prompt = rng.integers(3, VOCAB_SIZE, 12, dtype=np.int32)
    episodes, turns = zip(*(random_episode(rng, prompt) for _ in range(6)), strict=True)
    return [*groups, PromptGroup(prompt, list(episodes))], groups + [turn for each in turns for turn in each]
