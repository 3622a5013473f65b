"""A small sampler on transformers, inside rank 0's process, for machines without vLLM."""

import asyncio
import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count, groupby
from threading import Lock
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.sampling.engine import (
    NO_WEIGHTS,
    Check,
    Completion,
    Request,
    Sample,
    Sampling,
    Weights,
    Work,
    carry_on,
    checked,
    has_stopped,
    run_while_serving,
)
from megatron_easyppo.sampling.preallocated_cache import preallocate
from megatron_easyppo.weights.families.experts import unstacked
from megatron_easyppo.weights.folder import ModelFolder

# Bounds the key-value cache. A larger group is still sampled in one piece.
MAX_ROWS = 64


class TransformersEngine:
    def __init__(self, folder: ModelFolder, dtype: torch.dtype, device: torch.device) -> None:
        self._folder, self._device, self._has_weights = folder, device, folder.architecture.is_foreign
        self._version, self._model_in_use = 0, Lock()  # so its weights change only between two turns
        if folder.architecture.is_foreign:
            self._model = _read_model(folder, dtype).to(device)
            return
        with no_init_weights(), device:
            self._model = AutoModelForCausalLM.from_config(copy.deepcopy(folder.architecture.hf), dtype=dtype).eval()
        self._model.tie_weights()

    def load(self, weights: Weights, version: int = 0) -> None:
        places = {
            part: parameter.detach()[index]
            for name, parameter in self._model.named_parameters()
            for part, index in unstacked(name, parameter.shape).items()
        }
        with self._model_in_use:
            self._has_weights = False
            for name, tensor in checked(weights, self._folder):
                places[name.replace(self._folder.architecture.family.prefix, "model.", 1)].copy_(tensor)
            self._has_weights, self._version = True, version

    def run[T](self, work: Work[T], check: Check = carry_on) -> T:
        return run_while_serving(work, _Rounds(self._sample_alone), check)

    def _sample_alone(self, requests: list[Request], check: Check) -> list[Completion]:
        with self._model_in_use:
            if not self._has_weights:
                raise RunError(NO_WEIGHTS)
            return self._sample(requests, check)

    @torch.no_grad()
    def _sample(self, requests: list[Request], check: Check) -> list[Completion]:
        """All have the same temperature and top-p."""
        advance, device = self._forward_pass(), self._device

        # Each prompt is computed once, and its cache then copied for each of its samples.
        alike = [list(same) for _, same in groupby(requests, lambda request: request.tokens)]
        prompts = [torch.tensor(same[0].tokens, device=device) for same in alike]
        tokens = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        logits, cache = advance(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0), None)
        copies = torch.tensor([index for index, same in enumerate(alike) for _ in same], device=device)
        logits, mask = logits[copies], mask[copies]
        preallocate(cache)
        cache.reorder_cache(copies)

        generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        completions = [Completion([], [], []) for _ in requests]

        def goes_on(row: int) -> bool:
            tokens, sampling = completions[row].tokens, requests[row].sampling
            return len(tokens) < sampling.max_tokens and not has_stopped(tokens, sampling, self._folder)

        active = list(range(len(completions)))
        while True:
            check()
            chosen, logprobs = _draw(logits, requests[0].sampling, [generators[row] for row in active])
            for row, token, logprob in zip(active, chosen.tolist(), logprobs.tolist(), strict=True):
                completions[row].tokens.append(token)
                completions[row].logprobs.append(logprob)
                completions[row].weight_versions.append(self._version)
            if not (going := [index for index, row in enumerate(active) if goes_on(row)]):
                return completions
            if len(going) < len(active):
                cache.reorder_cache(torch.tensor(going, device=device))
                active, chosen, mask = [active[index] for index in going], chosen[going], mask[going]
            positions = mask.sum(1, keepdim=True)
            mask = torch.cat([mask, torch.ones_like(positions)], 1)
            logits, _ = advance(chosen[:, None], mask, positions, cache)

    def _forward_pass(self) -> Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Any]]:
        """From tokens, their mask, their positions and the cache, to the last position's logits and the cache."""
        model, vocab_size = self._model, self._folder.vocab_size

        def whole(tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> tuple[Tensor, Any]:
            """Some families scale or cap their logits."""
            inputs = {"attention_mask": mask, "position_ids": positions, "past_key_values": cache}
            state = model(tokens, **inputs, use_cache=True, logits_to_keep=1)
            if state.get("past_key_values") is None:
                raise UserError("the transformers engine cannot sample from this model: set rollout.engine=vllm")
            return state.logits[:, -1, :vocab_size].float(), state.past_key_values

        if self._folder.architecture.is_foreign:
            return whole
        head = model.lm_head.weight[:vocab_size].float()

        def with_fp32_head(tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> tuple[Tensor, Any]:
            # By position, as the cache's keyword differs between transformers releases.
            state = model.model(tokens, mask, positions, cache, use_cache=True)
            # With so few rows, a CPU is half again as fast at the transposed product.
            return (head @ state.last_hidden_state[:, -1].float().T).T.contiguous(), state.past_key_values

        return with_fp32_head


def _read_model(folder: ModelFolder, dtype: torch.dtype) -> Any:
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder.path, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    except Exception as error:
        raise UserError(f"transformers cannot load {folder.path}: {error}") from None
    if missing := sorted(report["missing_keys"]):  # transformers would leave them random
        raise UserError(f"{folder.path} lacks {len(missing)} of the model's tensors, such as {missing[0]}")
    return model


class _Rounds:
    """Samples once every open line has asked. So batches, and with them rounding, never depend on a tool's speed."""

    def __init__(self, sample: Callable[[list[Request], Check], list[Completion]]) -> None:
        self._sample, self._numbers, self._open = sample, count(), 0
        self._asked: dict[tuple[int, int], tuple[Request, asyncio.Future[Completion]]] = {}  # by group and line
        self._changed = asyncio.Event()

    @contextmanager
    def line(self, group: int) -> Iterator[Sample]:
        place = group, next(self._numbers)

        def ask(request: Request) -> asyncio.Future[Completion]:
            self._asked[place] = request, asyncio.Future()
            self._changed.set()
            return self._asked[place][1]

        self._open += 1
        try:
            yield ask
        finally:
            self._open -= 1
            self._changed.set()

    async def serve(self, check: Check) -> NoReturn:
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), 1)
            self._changed.clear()
            check()
            for wave in self._waves() if len(self._asked) == self._open else ():
                requests, answers = zip(*map(self._asked.pop, wave), strict=True)
                for answer, completion in zip(answers, self._sample(list(requests), check), strict=True):
                    answer.set_result(completion)
                await asyncio.sleep(0)  # their tools and rewards start, and run during the next wave

    def _waves(self) -> list[list[tuple[int, int]]]:
        waves: list[list[tuple[int, int]]] = []
        for places in (list(same) for _, same in groupby(sorted(self._asked), lambda place: place[0])):
            if not waves or len(waves[-1]) + len(places) > MAX_ROWS:
                waves.append([])
            waves[-1] += places
        return waves


def _draw(logits: Tensor, sampling: Sampling, generators: list[torch.Generator]) -> tuple[Tensor, Tensor]:
    """One token for each row, and its log-prob."""
    if not logits.isfinite().all():
        raise RunError("the sampler's logits are not finite")
    scores = logprobs = (logits / (sampling.temperature or 1)).log_softmax(-1)
    if sampling.top_p < 1:
        ranked, order = logprobs.exp().sort(descending=True)
        beyond = ranked.cumsum(-1) - ranked >= sampling.top_p
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    if sampling.temperature:
        # Gumbel-max with a generator for each row: neither its neighbours nor rounding change what a row draws.
        uniform = [torch.rand(logits.shape[1], generator=rng, device=logits.device) for rng in generators]
        scores = scores - torch.stack(uniform).log_().neg_().log_()
    chosen = scores.argmax(-1)
    return chosen, logprobs.gather(-1, chosen[:, None])[:, 0]
