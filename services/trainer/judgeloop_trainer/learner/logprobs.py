"""Logprobs of the sampled tokens, without ever holding the logits of more than a chunk."""

from collections.abc import Callable

import torch
from torch import Tensor

from judgeloop_common.nucleus import outside_nucleus

Head = Callable[[Tensor], Tensor]
"""Frozen weights that turn hidden states into float32 logits, temperature included."""


def chunked_logprobs(
    hidden: Tensor, head: Head, targets: Tensor, *, top_p: float, chunk_tokens: int, train_entropy: bool
) -> tuple[Tensor, Tensor]:
    """Each target's logprob and each position's entropy, with gradients to `hidden`.

    A token's logprob depends only on its own hidden state. So its slope is taken while the chunk's
    logits exist, and only the slope, which is as small as the hidden state, is kept for the backward
    pass. Checkpointing the chunks would save as much memory, but compute the logits twice.
    """
    logprobs, entropies = [], []
    for states, tokens in zip(hidden.split(chunk_tokens), targets.split(chunk_tokens), strict=True):
        leaf = states.detach().requires_grad_(states.requires_grad)
        scores = head(leaf).log_softmax(-1)
        with torch.set_grad_enabled(leaf.requires_grad and train_entropy):
            probs = scores.exp()
            entropy = -torch.linalg.vecdot(probs, scores)
        logprob = scores.gather(-1, tokens[:, None])[:, 0]
        if top_p < 1:
            # The sampled token counts as inside: it was, under the policy that sampled it.
            outside = outside_nucleus(probs.detach(), top_p).scatter_(-1, tokens[:, None], False)
            logprob = logprob - scores.masked_fill(outside, -torch.inf).logsumexp(-1)
        logprobs.append(_linearize(logprob, leaf, states))
        entropies.append(_linearize(entropy, leaf, states))
        del scores, probs, logprob, entropy  # or they would live on beside the next chunk's
    return torch.cat(logprobs), torch.cat(entropies)


def _linearize(values: Tensor, leaf: Tensor, states: Tensor) -> Tensor:
    """The same values with the same gradient, now with respect to `states` and free of the logits."""
    if not values.requires_grad:
        return values
    (slope,) = torch.autograd.grad(values.sum(), leaf, retain_graph=True)
    return values.detach() + ((states - states.detach()) * slope).sum(-1)
