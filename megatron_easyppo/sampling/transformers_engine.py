"""A small sampler on transformers, inside rank 0's process, for machines without vLLM."""

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import groupby
from threading import Event, Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM
from transformers.initialization import no_init_weights

from megatron_easyppo.errors import RunError, UserError
from megatron_easyppo.sampling.engine import NO_WEIGHTS, OpenStream, Weights, checked
from megatron_easyppo.sampling.preallocated_cache import preallocate
from megatron_easyppo.sampling.requests import Completion, Request, SamplingParams, StopRule
from megatron_easyppo.sampling.rounds import Rounds
from megatron_easyppo.sampling.routing_recorder import RoutingRecorder
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.stacked_experts import unstacked


class TransformersEngine:
    def __init__(self, folder: ModelFolder, dtype: torch.dtype, device: torch.device, executor: Executor) -> None:
        """The model's passes run in `executor`, as they would block the event loop."""
        self._folder = folder
        self._device = device
        self._executor = executor
        self._stop_rule = StopRule(folder.tokenizer, folder.stop_tokens)
        self._has_weights = folder.architecture.is_foreign  # such a model is read from disk
        self._version = 0
        self._model_in_use = Lock()  # so its weights change only between two turns
        if folder.architecture.is_foreign:
            self._model = _read_model(folder, dtype).to(device)
            return
        with no_init_weights(), device:
            self._model = AutoModelForCausalLM.from_config(copy.deepcopy(folder.architecture.hf), dtype=dtype).eval()
        self._model.tie_weights()
        self._recorder = RoutingRecorder(self._model, folder.architecture) if folder.architecture.experts else None

    def load(self, weights: Weights, version: int = 0) -> None:
        places = {
            part: tensor[index]
            for name, tensor in self._model.state_dict().items()  # which has a router's bias, unlike the parameters
            for part, index in unstacked(name, tensor.shape).items()
        }
        with self._model_in_use:
            self._has_weights = False
            for name, tensor in checked(weights, self._folder):
                places[name.replace(self._folder.architecture.family.prefix, "model.", 1)].copy_(tensor)
            self._has_weights, self._version = True, version

    @asynccontextmanager
    async def sampling(self) -> AsyncIterator[OpenStream]:
        has_ended = Event()

        async def sample(requests: list[Request]) -> list[Completion]:
            return await asyncio.wrap_future(self._executor.submit(self._sample_under_lock, requests, has_ended))

        rounds = Rounds(sample)
        serving = asyncio.create_task(rounds.serve())
        try:
            yield rounds.open_stream
        finally:
            has_ended.set()
            serving.cancel()

    def _sample_under_lock(self, requests: list[Request], has_ended: Event) -> list[Completion]:
        with self._model_in_use:
            if not self._has_weights:
                raise RunError(NO_WEIGHTS)
            return self._sample(requests, has_ended)

    @torch.no_grad()
    def _sample(self, requests: list[Request], has_ended: Event) -> list[Completion]:
        """Sample the requests as one batch. All must have the same temperature and top-p.

        It stops early once `has_ended` is set, since nobody then waits for the result.
        """
        advance, device = self._forward_pass(), self._device

        # Each prompt is computed once, and its cache then copied for each of its samples.
        alike = [list(same) for _, same in groupby(requests, lambda request: request.tokens)]
        prompts = [torch.tensor(same[0].tokens, device=device) for same in alike]
        tokens = pad_sequence(prompts, batch_first=True, padding_side="left")
        mask = pad_sequence([torch.ones_like(prompt) for prompt in prompts], batch_first=True, padding_side="left")
        logits, cache = advance(tokens, mask, (mask.cumsum(1) - 1).clamp(min=0), None)
        recorder = self._recorder if any(request.params.reports_routing for request in requests) else None
        experts: list[list[np.ndarray]] = []  # for each request, from each pass
        if recorder:
            of_prompts = zip(recorder.last_pass(len(alike)), alike, strict=True)
            experts = [[own[len(own) - len(r.tokens) + r.routed_tokens :]] for own, same in of_prompts for r in same]
        copies = torch.tensor([index for index, same in enumerate(alike) for _ in same], device=device)
        logits, mask = logits[copies], mask[copies]
        preallocate(cache)
        cache.reorder_cache(copies)

        generators = [torch.Generator(device).manual_seed(request.seed) for request in requests]
        completions = [Completion([], [], []) for _ in requests]

        def goes_on(row: int) -> bool:
            tokens, params = completions[row].tokens, requests[row].params
            return len(tokens) < params.max_tokens and not self._stop_rule.has_stopped(tokens, params)

        active = list(range(len(completions)))
        while True:
            chosen, logprobs = _draw(logits, requests[0].params, [generators[row] for row in active])
            for row, token, logprob in zip(active, chosen.tolist(), logprobs.tolist(), strict=True):
                completions[row].tokens.append(token)
                completions[row].logprobs.append(logprob)
                completions[row].weight_versions.append(self._version)
            going = [index for index, row in enumerate(active) if goes_on(row)]
            if not going or has_ended.is_set():
                break
            if len(going) < len(active):
                cache.reorder_cache(torch.tensor(going, device=device))
                active, chosen, mask = [active[index] for index in going], chosen[going], mask[going]
            positions = mask.sum(1, keepdim=True)
            mask = torch.cat([mask, torch.ones_like(positions)], 1)
            logits, _ = advance(chosen[:, None], mask, positions, cache)
            for row, own in zip(active, recorder.last_pass(len(active)), strict=True) if recorder else ():
                experts[row].append(own)
        return [
            replace(completion, experts=np.concatenate(experts[row]))
            if requests[row].params.reports_routing
            else completion
            for row, completion in enumerate(completions)
        ]

    def _forward_pass(self) -> Callable[[Tensor, Tensor, Tensor, Any], tuple[Tensor, Any]]:
        """A function from tokens, their mask, their positions and the cache to the last logits and the cache."""
        model, vocab_size = self._model, self._folder.vocab_size

        def whole(tokens: Tensor, mask: Tensor, positions: Tensor, cache: Any) -> tuple[Tensor, Any]:
            """Run the model with its own head, since some families scale or cap their logits."""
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


def _draw(logits: Tensor, params: SamplingParams, generators: list[torch.Generator]) -> tuple[Tensor, Tensor]:
    """One token for each row, and its log-prob."""
    if not logits.isfinite().all():
        raise RunError("the sampler's logits are not finite")
    scores = logprobs = (logits / (params.temperature or 1)).log_softmax(-1)
    if params.top_p < 1:
        ranked, order = logprobs.exp().sort(descending=True)
        beyond = ranked.cumsum(-1) - ranked >= params.top_p
        scores = scores.masked_fill(beyond.scatter(-1, order, beyond), -torch.inf)
    if params.temperature:
        # Gumbel-max with a generator for each row: neither its neighbours nor rounding change what a row draws.
        uniform = [torch.rand(logits.shape[1], generator=rng, device=logits.device) for rng in generators]
        scores = scores - torch.stack(uniform).log_().neg_().log_()
    chosen = scores.argmax(-1)
    return chosen, logprobs.gather(-1, chosen[:, None])[:, 0]
