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
    chunks = zip(hidden.split(chunk_tokens), targets[:, None].split(chunk_tokens), strict=True)
    logprobs, entropies = zip(
        *(_chunk(states, head, tokens, top_p, train_entropy) for states, tokens in chunks), strict=True
    )
    return torch.cat(logprobs), torch.cat(entropies)


def _chunk(
    states: Tensor, head: Head, tokens: Tensor, top_p: float, train_entropy: bool
) -> tuple[Tensor, Tensor]:
    """The softmax's slopes are written out, which halves autograd's passes over the logits."""
    leaf = states.detach().requires_grad_(states.requires_grad)
    logits = head(leaf)

    def with_gradient(values: Tensor, descent: Tensor) -> Tensor:
        """`descent` is minus the slope of `values` in the logits."""
        (slope,) = torch.autograd.grad(logits, leaf, descent, retain_graph=True)
        return values - ((states - states.detach()) * slope).sum(-1)

    scores = logits.detach().log_softmax(-1)
    probs, logprob = scores.exp(), scores.gather(-1, tokens)[:, 0]
    weighted = scores.mul_(probs)
    entropy = -weighted.sum(-1)
    if leaf.requires_grad and train_entropy:
        entropy = with_gradient(entropy, weighted.addcmul_(probs, entropy[:, None]))
    if top_p < 1:
        # The sampled token counts as inside: it was, under the policy that sampled it.
        outside = outside_nucleus(probs, top_p).scatter_(-1, tokens, False)
        mass = probs.masked_fill_(outside, 0).sum(-1)
        probs, logprob = probs.div_(mass[:, None]), logprob - mass.log()
    if leaf.requires_grad:
        logprob = with_gradient(logprob, probs.scatter_add_(-1, tokens, probs.new_full(tokens.shape, -1)))
    return logprob, entropy
