"""Log-probs and entropy from hidden states, with the vocabulary split over ranks and the tokens into chunks."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_CPU_CHUNK_TOKENS = 512
_GPU_CHUNK_LOGITS = 2**28  # 1 GiB in fp32
# Finite, so that probability x log-prob is 0 there and not NaN, even on a rank that holds only excluded rows.
_EXCLUDED_LOGIT = -1e30


def tokens_in_a_chunk(vocabulary_rows: int, on_gpu: bool) -> int:
    """The chunk size. Each chunk touches the output matrix's whole gradient, so a GPU gets few and large chunks."""
    if not on_gpu:
        return _CPU_CHUNK_TOKENS
    return max(1, _GPU_CHUNK_LOGITS // vocabulary_rows // 256) * 256


def logprobs_and_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    vocab_size: int,
    temperature: float,
    group: dist.ProcessGroup,
    chunk_tokens: int | None = None,
) -> Tensor:
    """[tokens, 2] Each target's log-prob and its distribution's entropy, in fp32, the same on every rank.

    `hidden` is [tokens, width] and `weight` is this rank's rows of the output matrix. Rows from `vocab_size` on take
    no part. The gradient of `hidden` is this rank's share: the caller sums it over the group.
    Logits exist for one chunk at a time; the backward pass computes them again.
    """
    chunk_tokens = chunk_tokens or tokens_in_a_chunk(len(weight), weight.is_cuda)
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
        softmax = _fused(_local_softmax) if hidden.is_cuda else _local_softmax
        local = hidden.new_empty(3, len(hidden), dtype=torch.float32)
        for chunk in _chunks(len(hidden), chunk_tokens):
            local[:, chunk] = softmax(_logits(hidden[chunk], weight, live_rows, temperature), rows[chunk])
        local[1] = torch.where(owned, local[1], 0)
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
        live_rows, temperature, chunk_tokens = ctx.chunking
        grad_logprob, grad_entropy = (grad / temperature).split(1, -1)
        # d log p_a / d z_v = [v = a] - p_v  and  d H / d z_v = -p_v (log p_v + H)
        constant = -grad_logprob - grad_entropy * entropy[:, None]
        grad_hidden = torch.empty_like(hidden)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        softmax_slopes = _fused(_softmax_slopes) if hidden.is_cuda else _softmax_slopes
        for chunk in _chunks(len(hidden), chunk_tokens):
            logits = _logits(hidden[chunk], weight, live_rows, temperature)
            terms = log_mass[chunk, None], constant[chunk], grad_entropy[chunk]
            # A likely target's 1 - p is a small difference, which has to be taken before anything is rounded to bf16.
            at_targets = _softmax_slopes(logits.gather(-1, rows[chunk]), *terms, torch.float32)
            at_targets += grad_logprob[chunk] * owned[chunk, None]
            slopes = softmax_slopes(logits, *terms, weight.dtype).scatter_(-1, rows[chunk], at_targets.to(weight.dtype))
            del logits
            grad_hidden[chunk] = _fp32_product(slopes, weight)
            if grad_weight is not None:
                _add_product(grad_weight, slopes.T, hidden[chunk])
            del slopes  # before the next chunk's logits are made
        return grad_hidden, None if grad_weight is None else grad_weight.to(weight.dtype), None, None, None, None, None


def _chunks(tokens: int, chunk_tokens: int) -> list[slice]:
    return [slice(start, start + chunk_tokens) for start in range(0, tokens, chunk_tokens)]


def _logits(hidden: Tensor, weight: Tensor, live_rows: int, temperature: float) -> Tensor:
    logits = _fp32_product(hidden, weight.T)
    if temperature != 1:
        logits /= temperature
    logits[:, live_rows:] = _EXCLUDED_LOGIT
    return logits


def _local_softmax(logits: Tensor, rows: Tensor) -> Tensor:
    """[3, tokens] The log of the mass, the log-prob of `rows`, and the entropy. It may overwrite the logits."""
    # Not log_softmax: on a CPU its running sum loses the smallest terms, which add up in a large vocabulary.
    logits = _to_overwrite(logits)
    largest = logits.amax(-1)
    masses = logits.sub_(largest[:, None]).exp()
    total = masses.sum(-1)
    log_total = total.log()
    entropy = log_total - masses.mul_(logits).sum(-1) / total
    return torch.stack([largest + log_total, logits.gather(-1, rows)[:, 0] - log_total, entropy])


def _softmax_slopes(
    logits: Tensor, log_mass: Tensor, constant: Tensor, grad_entropy: Tensor, dtype: torch.dtype
) -> Tensor:
    """The gradient of the logits, without the targets' own term. It may overwrite the logits."""
    logprobs = _to_overwrite(logits).sub_(log_mass)
    return torch.addcmul(constant, logprobs, -grad_entropy).mul_(logprobs.exp_()).to(dtype)


@cache
def _fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Compile `function` into one kernel for chunks of any length, which saves about ten trips through the logits."""
    return torch.compile(function, dynamic=True)


def _to_overwrite(logits: Tensor) -> Tensor:
    """The logits, or a copy when compiling: a fused kernel never stores the copy, but would store a changed input."""
    return logits.clone() if torch.compiler.is_compiling() else logits


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add `left @ right` to `total` in place, so that no second matrix of that size is written and read."""
    if left.is_cuda and left.dtype != torch.float32:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())


def _fp32_product(left: Tensor, right: Tensor) -> Tensor:
    """The matrix product in fp32. Rounding a logit near 20 to bf16 would move its log-prob by up to 0.06."""
    if left.is_cuda and left.dtype != torch.float32:
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()
