"""Compare the peak tensor memory that `plan` predicts for an update with what the ranks really hold.

Each case builds a random model, and updates the actor and the critic twice on responses at the length limit. On a
machine with GPUs, a case that needs more of them than there are is left out.
"""

import argparse
import os
import tempfile
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from megatron_easyppo.batch import Batch
from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.launcher import Launcher, open_launcher
from megatron_easyppo.cluster.nodes import Allocation
from megatron_easyppo.cluster.placement import ranks_asked
from megatron_easyppo.cluster.world import World
from megatron_easyppo.commands.preflight import check_job
from megatron_easyppo.commands.verify import toy
from megatron_easyppo.config import load_config
from megatron_easyppo.runs.folder import RunFolder
from megatron_easyppo.trainer.memory import TrainerMemory, trained_models
from megatron_easyppo.weights.folder import ModelFolder

SIZES = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4}
HEADS = {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 32, "max_position_embeddings": 8192}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
SIGMOID_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
SIGMOID_EXPERTS |= {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT_ATTENTION = {"num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 64}
LATENT_ATTENTION |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
# The family, its changes to those sizes, the tokens in a sequence, and the settings.
CASES: list[tuple[str, dict[str, Any], int, str]] = [
    ("llama", {}, 1024, ""),
    ("llama", {"hidden_size": 512, "vocab_size": 32000}, 128, "parallel.data=2"),
    ("qwen3", {"tie_word_embeddings": True}, 2048, "parallel.tensor=2"),
    ("qwen3", {"num_hidden_layers": 8}, 256, "parallel.pipeline=2 model.dtype=bfloat16"),
    ("qwen2", {"num_hidden_layers": 8}, 512, "parallel.pipeline=2 parallel.virtual_pipeline=2"),
    ("qwen3", {}, 2048, "parallel.context=2"),
    ("llama", {"intermediate_size": 2048}, 2048, "model.recompute_activations=true"),
    ("llama", {}, 1024, "parallel.tensor=4"),
    ("qwen3_moe", EXPERTS, 1024, "parallel.data=2 parallel.expert=2"),
    ("qwen3_5", DELTA_NET, 512, "parallel.tensor=2 critic.parallel.pipeline=2"),
    ("glm4_moe", SIGMOID_EXPERTS, 1024, "parallel.tensor=2 parallel.expert=2"),
    ("deepseek_v3", SIGMOID_EXPERTS | LATENT_ATTENTION, 1024, "parallel.tensor=2 parallel.expert=2"),
]
PROMPT_TOKENS = 32
FIXED = {
    "parallel.data": 1,
    "model.offload": "false",
    "data.max_prompt_tokens": PROMPT_TOKENS,
    "rollout.engine": "transformers",
    "rollout.prompts_per_step": 2,
    "rollout.samples_per_prompt": 2,
    "critic.mini_batches": 1,
}


class TensorCounter(TorchDispatchMode):
    """The peak of the bytes in live storages, which torch itself counts only on GPUs."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._live = self._peak = 0

    def __torch_dispatch__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for storage in (leaf.untyped_storage() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)):
            if id(storage) not in self._sizes and storage.device.type == "cpu":
                self._sizes[id(storage)] = storage.nbytes()
                self._live += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage))
        self._peak = max(self._peak, self._live)
        return result

    def _forget(self, storage: int) -> None:
        self._live -= self._sizes.pop(storage)

    def during(self, work: Callable[..., Any], *arguments: Any) -> int:
        self._peak = self._live
        work(*arguments)
        return self._peak


def during_on_gpu(work: Callable[..., Any], *arguments: Any) -> int:
    torch.cuda.reset_peak_memory_stats()
    work(*arguments)
    return torch.cuda.max_memory_allocated()


def full_batch(length: int, vocab_size: int) -> Batch:
    actions, episodes = 4 * (length - PROMPT_TOKENS), torch.arange(4)
    return Batch(
        tokens=torch.randint(vocab_size, (4 * length,), generator=torch.Generator().manual_seed(0)),
        action_mask=(torch.arange(length) >= PROMPT_TOKENS).repeat(4),
        segment_lengths=torch.full((4,), length),
        segment_episodes=episodes,
        rewards=torch.linspace(0, 1 / length, actions),
        sampler_logprobs=torch.zeros(actions),
        groups=episodes // 2,
        truncated=torch.zeros(4, dtype=torch.bool),
    )


def measure(launch: Launch, world: World) -> None:
    from megatron_easyppo.algorithm.step import prepare_step
    from megatron_easyppo.job_setup import build_models
    from megatron_easyppo.trainer.layers import attention

    # torch cannot create this subclass of Tensor, which holds no data, while the counter watches.
    attention.causal_lower_right = _disable_current_modes()(attention.causal_lower_right)
    config, folder, on_gpu = launch.config, ModelFolder(launch.model), world.device.type == "cuda"
    folder.vocab_size = folder.architecture.hf.vocab_size  # its tokenizer has only a few words
    batch, counter = full_batch(folder.architecture.longest_sequence(config), folder.vocab_size), TensorCounter()
    during = during_on_gpu if on_gpu else counter.during
    with nullcontext() if on_gpu else counter:
        actor, critic = build_models({"actor": folder}, config, world.device)
        assert critic
        prepared, _ = prepare_step(actor, critic, batch)
        for _ in range(2):  # the first update creates Adam's moments
            peaks = {
                "actor": during(actor.update, batch, batch.episode_mask(), prepared),
                "critic": during(critic.update, batch, batch.episode_mask(), prepared),
            }
    models = trained_models(config, folder.architecture, folder.architecture)
    memory = TrainerMemory.of(models, config, len(launch.placement.ranks), on_gpu)
    everyone, cells = world.on_all(lambda: peaks), []
    for name in peaks:
        predicted, measured = memory.updates[name].max(), max(entry[name] for entry in everyone)
        cells.append(f"{predicted / 2**20:.0f} / {measured / 2**20:.0f} ({predicted / measured - 1:+.0%})")
    if world.is_leader:
        (launch.run.path / "cells").write_text(" | ".join(cells))


def run_case(launcher: Launcher, folder: Path, family: str, changes: dict[str, Any], length: int, words: str) -> None:
    settings = dict(word.split("=", 1) for word in toy.create(folder)) | FIXED | {"run.dir": folder}
    settings |= {"rollout.max_response_tokens": length - PROMPT_TOKENS, "model.micro_batch_tokens": length}
    config = load_config([f"{k}={v}" for k, v in (settings | dict(w.split("=") for w in words.split())).items()])
    if 0 < launcher.gpus[0] < (ranks_asked(config) or 1):
        return
    sizes = SIZES | HEADS | {"tie_word_embeddings": False} | changes
    if family == "qwen3_5":
        nested = transformers.AutoConfig.for_model(family, text_config=sizes, vision_config=VISION)
        model = transformers.AutoModelForImageTextToText.from_config(nested)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))
    model.save_pretrained(config.model.path)
    launcher.run(check_job(launcher, config), f"{Path(__file__).stem}:measure")
    shape, flags = f"{sizes['num_hidden_layers']} x {sizes['hidden_size']}", [f"`{word}`" for word in words.split()]
    print(f"| {family}, {shape} | {length} | {' '.join(flags)} | {(folder / 'cells').read_text()} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", type=int, nargs="*", help="their numbers, from 0; all by default")
    chosen = parser.parse_args().cases or range(len(CASES))
    os.environ["PYTHONPATH"] = str(Path(__file__).parent)  # the ranks import this file
    print("| Model, layers x width | Tokens | Settings | Actor, MiB predicted / measured | Critic |")
    print("|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as scratch, open_launcher(Allocation(), RunFolder(Path(scratch))) as launcher:
        for index in chosen:
            run_case(launcher, Path(scratch, str(index)), *CASES[index])


if __name__ == "__main__":
    main()
