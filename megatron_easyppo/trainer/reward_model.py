"""The reward model that a job runs itself.

Every rank holds all of it, in transformers' own classes, and scores a share of the conversations. So any architecture
will do, and the trainer's layout has no part in a score. This module does not import Megatron.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import count

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedConfig

from megatron_easyppo.cluster.parallel_map import on_ranks
from megatron_easyppo.cluster.world import World
from megatron_easyppo.config import Config
from megatron_easyppo.errors import RunError, attempt, unwrap
from megatron_easyppo.trainer.offload import HostOffload
from megatron_easyppo.weights.classifier import ClassifierFolder, Encoding, Messages

log = logging.getLogger(__name__)

Score = float | str  # a string says why a conversation has no score

# Padding on the right is tested to leave the scores of these model types alone. It changes those of some others, such
# as XLNet and FNet, so any other type scores one conversation at a time.
BATCHED_MODEL_TYPES = (
    *("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "gemma", "gemma2", "olmo2", "gpt2", "gpt_neox"),
    "deepseek_v3",
    *("bert", "roberta", "xlm-roberta", "deberta-v2", "electra", "modernbert"),
)


class RewardModel:
    """Scores conversations on all the ranks together. Every rank builds it, and makes the same calls."""

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._world = config, world
        loaded = attempt(self._load)
        world.wait_for_all()
        world.on_all(lambda: unwrap(loaded))

    def _load(self) -> None:
        config, device = self._config, self._world.device
        assert config.task.local_reward_model
        self._folder = ClassifierFolder.find(config.task.local_reward_model)
        self._model = self._folder.load(config.model.dtype)
        self._batch_tokens = config.model.micro_batch_tokens if _can_be_batched(self._folder.hf) else 0
        is_offloaded = device.type == "cuda" and offloads_reward_model(config)
        # The tensors move one at a time, as a vLLM server that is awake may leave no room for all of them.
        self._offloads = []
        for tensor in (*self._model.parameters(), *self._model.buffers()):
            tensor.data = tensor.data.to(device, copy=True)  # even on a CPU, as the mapped file may change
            self._offloads.append(_offload_of(tensor, is_offloaded))

    def score(self, lengths: list[int], read: Callable[[list[int]], list[Messages]]) -> list[Score]:
        """Every rank passes the rough lengths of all conversations, and gets all of their scores or the same error.

        Each rank reads only its own share of them, by their indices.
        """
        ranks = dist.get_world_size()
        by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
        shares = [by_length[rank::ranks] for rank in range(ranks)]
        scores: dict[int, Score] = {}
        for share in on_ranks(self._world)(
            lambda own: self._score_share(dict(zip(own, read(own), strict=True))), shares
        ):
            scores |= share
        return [scores[index] for index in range(len(lengths))]

    def _score_share(self, conversations: dict[int, Messages]) -> dict[int, Score]:
        scores: dict[int, Score] = {}
        encodings: dict[int, Encoding] = {}
        for index, messages in conversations.items():
            try:
                encodings[index] = self._folder.encode(messages)
            except ValueError as error:
                scores[index] = str(error)
        if not encodings:
            return scores
        lengths = {index: len(encoding["input_ids"]) for index, encoding in encodings.items()}
        with self._on_device():
            for batch in _batches(lengths, self._batch_tokens):
                outputs = self._forward([encodings[index] for index in batch])
                for index, output in zip(batch, outputs, strict=True):
                    scores[index] = output if math.isfinite(output) else f"the reward model's score is {output}"
        return scores

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            with ExitStack() as stack:
                for offload in self._offloads:
                    stack.enter_context(offload.on_device(read_only=True))
                yield
        except torch.OutOfMemoryError:
            raise RunError(
                f"the reward model ran out of GPU memory on rank {self._world.rank}. Lower model.micro_batch_tokens, "
                "give a colocated vLLM a lower --gpu-memory-utilization in rollout.vllm_args, "
                "or serve the reward model on other GPUs and give task.reward_model its URL"
            ) from None

    @torch.no_grad()
    def _forward(self, encodings: list[Encoding]) -> list[float]:
        def padded(rows: list[list[int]], padding: int) -> Tensor:
            tensors = [torch.tensor(row) for row in rows]
            return pad_sequence(tensors, batch_first=True, padding_value=padding).to(self._world.device)

        tokens = [encoding["input_ids"] for encoding in encodings]
        pad_token = self._pad_token(tokens)
        self._model.config.get_text_config().pad_token_id = pad_token
        inputs = {
            "input_ids": padded(tokens, pad_token),
            "attention_mask": padded([[1] * len(row) for row in tokens], 0),
        }
        if "token_type_ids" in encodings[0]:
            inputs["token_type_ids"] = padded([encoding["token_type_ids"] for encoding in encodings], 0)
        return self._model(**inputs).logits[:, 0].tolist()

    def _pad_token(self, tokens: list[list[int]]) -> int:
        """The token with which to pad this batch.

        A decoder is scored at its last token that is not its config's pad token. So only that token may pad a batch,
        whatever the tokenizer names. A model without one is scored at its last token, and any token that ends none of
        the rows will do.
        """
        declared = getattr(self._folder.hf.get_text_config(), "pad_token_id", None)
        if declared is not None and 0 <= declared < self._folder.vocab_size:
            return declared
        last_tokens = {row[-1] for row in tokens}
        return next(token for token in count() if token not in last_tokens)


def open_reward_model(config: Config, with_weights: bool = True) -> ClassifierFolder:
    """Check a local reward model in one process and without a GPU, after downloading it if need be."""
    assert config.task.local_reward_model
    folder = ClassifierFolder.find(config.task.local_reward_model, with_weights)
    folder.require_usable_template()
    if with_weights:
        folder.load("auto")
    return folder


def warn_if_episodes_may_be_too_long(config: Config, folder: ClassifierFolder) -> None:
    longest = config.data.max_prompt_tokens + config.rollout.max_response_tokens
    if folder.max_tokens and longest > folder.max_tokens:
        log.warning(
            "the reward model takes at most %d tokens, but data.max_prompt_tokens and rollout.max_response_tokens "
            "allow %d. A longer conversation gets no score, and counts as a failed episode",
            *(folder.max_tokens, longest),
        )


def offloads_reward_model(config: Config) -> bool:
    """Whether, in a job on GPUs, the reward model's weights wait in host memory between calls."""
    return config.model.offload or config.rollout.placement == "colocated"


def _offload_of(tensor: Tensor, enabled: bool) -> HostOffload:
    return HostOffload(lambda: [tensor], enabled)


def _can_be_batched(hf: PreTrainedConfig) -> bool:
    # LongRoPE chooses its frequencies by the longest row of a batch.
    uses_longrope = (getattr(hf, "rope_parameters", None) or {}).get("rope_type") == "longrope"
    return hf.model_type in BATCHED_MODEL_TYPES and not uses_longrope


def _batches(lengths: dict[int, int], budget: int) -> Iterator[list[int]]:
    """Indices of similar length, with at most `budget` tokens once they are padded. A longer sequence goes alone."""
    waiting = sorted(lengths, key=lengths.__getitem__, reverse=True)
    while waiting:
        rows = max(1, budget // lengths[waiting[0]])
        yield waiting[:rows]
        del waiting[:rows]
