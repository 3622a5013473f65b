"""Log-probs and entropy from hidden states, with the vocabulary split over ranks and the tokens into chunks."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

CHUNK_TOKENS = 512
# Finite, so that probability x log-prob is 0 there and not NaN, even on a rank that holds only excluded rows.
_EXCLUDED_LOGIT = -1e30


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup,
    chunk_tokens: int = CHUNK_TOKENS,
) -> Tensor:
    """[tokens, 2] Each target's log-prob and its distribution's entropy, in fp32, the same on every rank.

    `hidden` is [tokens, width] and `weight` is this rank's rows of the output matrix. Rows from `vocab_size` on take
    no part. The gradient of `hidden` is this rank's share: the caller sums it over the group.
    Logits exist for one chunk at a time; the backward pass computes them again.
    """
    first_row = group.rank() * len(weight)
    live_rows = max(0, vocab_size - first_row)
    return _ChunkedSoftmax.apply(hidden, weight, targets - first_row, live_rows, temperature, group, chunk_tokens)


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        rows: Tensor,
        live_rows: int,
        temperature: float,
        group: dist.ProcessGroup,
        chunk_tokens: int,
    ) -> Tensor:
        owned = (rows >= 0) & (rows < len(weight))
        rows = rows.clamp(0, len(weight) - 1)[:, None]
        ctx.chunking = live_rows, temperature, chunk_tokens

        # Each rank takes the softmax of its own rows; one collective then mixes the ranks' distributions.
        local = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for chunk, logits in _logits_by_chunk(hidden, weight, *ctx.chunking):
            log_mass = logits.logsumexp(-1)
            logprobs = logits.sub_(log_mass[:, None])
            target = torch.where(owned[chunk], logprobs.gather(-1, rows[chunk])[:, 0], 0)
            local[:, chunk] = torch.stack([log_mass, target, -logprobs.exp().mul_(logprobs).sum(-1)])
        gathered = [torch.empty(4, len(hidden), device=hidden.device) for _ in range(group.size())]
        dist.all_gather(gathered, torch.cat([local, owned[None]]), group=group)
        log_masses, targets, entropies, owners = torch.stack(gathered, 1)  # each [ranks, tokens]

        log_shares = log_masses.log_softmax(0)
        entropy = (log_shares.exp() * (entropies - log_shares)).sum(0)
        ctx.save_for_backward(hidden, weight, rows, owned, log_masses.logsumexp(0), entropy)
        return torch.stack([(targets + owners * log_shares).sum(0), entropy], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, rows, owned, log_mass, entropy = ctx.saved_tensors
        _, temperature, _ = ctx.chunking
        grad_logprob, grad_entropy = (grad / temperature).split(1, -1)
        grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(weight, dtype=torch.float32)
        for chunk, logits in _logits_by_chunk(hidden, weight, *ctx.chunking):
            # d log p_a / d z_v = [v = a] - p_v  and  d H / d z_v = -p_v (log p_v + H)
            logprobs = logits.sub_(log_mass[chunk, None])
            probs = logprobs.exp()
            slopes = logprobs.add_(entropy[chunk, None]).mul_(probs).mul_(-grad_entropy[chunk])
            slopes.addcmul_(probs, -grad_logprob[chunk])
            slopes = slopes.scatter_add_(-1, rows[chunk], grad_logprob[chunk] * owned[chunk, None]).to(weight.dtype)
            grad_hidden[chunk] = _fp32_product(slopes, weight)
            grad_weight += _fp32_product(slopes.T, hidden[chunk])
        return grad_hidden, grad_weight.to(weight.dtype), None, None, None, None, None


def _logits_by_chunk(
    hidden: Tensor, weight: Tensor, live_rows: int, temperature: float, chunk_tokens: int
) -> Iterator[tuple[slice, Tensor]]:
    for start in range(0, len(hidden), chunk_tokens):
        chunk = slice(start, start + chunk_tokens)
        logits = _fp32_product(hidden[chunk], weight.T).div_(temperature)
        logits[:, live_rows:] = _EXCLUDED_LOGIT
        yield chunk, logits


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """Rounding a logit near 20 to bf16 would move its log-prob by up to 0.06."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
