"""Compares a model's logits in transformers and in Megatron. Both run in fp32 on the CPU, a layer at a time."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn import Module

from megatron_easyppo.config import Config, resolve
from megatron_easyppo.errors import RunError
from megatron_easyppo.trainer.build import build_chunks
from megatron_easyppo.trainer.groups import create_groups
from megatron_easyppo.trainer.heads import ValueHead
from megatron_easyppo.trainer.sequences import PackedSequences
from megatron_easyppo.trainer.shards import shards_of
from megatron_easyppo.weights.architecture import read_hf_config
from megatron_easyppo.weights.folder import ModelFolder
from megatron_easyppo.weights.json_files import read_json

_TOKENS = 64
_TOLERANCE = 1e-3  # as a fraction of the largest logit


@torch.no_grad()
def require_same_logits(hf: Path, megatron: ModelFolder) -> float:
    """Return the largest difference between the two models' logits, or raise if it exceeds the tolerance."""
    length = min(_TOKENS, megatron.architecture.hf.max_position_embeddings)
    tokens = torch.randint(megatron.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    expected = _from_transformers(hf, megatron, tokens)
    difference = float((_from_megatron(megatron, tokens)[:, : expected.shape[1]] - expected).abs().max())
    if not difference <= (limit := _TOLERANCE * float(expected.abs().max())):
        raise RunError(
            f"Megatron's logits differ from transformers' by {difference:.3g}, but the tolerance is {limit:.3g}"
        )
    return difference


def _from_transformers(folder: Path, like: ModelFolder, tokens: Tensor) -> Tensor:
    """The logits from transformers. Its loader maps the files into memory, as long as it has no dtype to change."""
    transformers.logging.disable_progress_bar()
    loader: Any = transformers.AutoModelForCausalLM
    config = read_hf_config(folder, read_json(folder / "config.json"))
    if like.has_value_head:
        loader = getattr(transformers, config.architectures[0])  # no Auto class builds it for a text-only Qwen3.5
    options: dict[str, Any] = {"dtype": "auto", "output_loading_info": True, "trust_remote_code": False}
    # A language model inside a vision-language one is found only if the loader reads the config itself.
    options |= {"config": config} if like.has_value_head or config.get_text_config() is config else {}
    model, report = loader.from_pretrained(folder, **options)
    if missing := sorted(report["missing_keys"]):
        raise RunError(f"transformers finds no weights for {len(missing)} tensors, such as {missing[0]}")
    stored = ModelFolder(folder, like.has_value_head).weights
    decoder, prefix = model.get_decoder(), like.architecture.family.prefix
    # The loader has rounded these to the model's dtype.
    for row in (row for row in like.rows if row.always_fp32 and not row.is_fixed):
        (name,) = row.parts
        decoder.get_parameter(name.removeprefix(prefix)).data = stored.read(row.key)
    _load_one_at_a_time(list(decoder.layers), Module.float)
    for module in (decoder.embed_tokens, decoder.norm, model.score if like.has_value_head else model.lm_head):
        module.float()
    return model(tokens, use_cache=False).logits[0]


def _from_megatron(folder: ModelFolder, tokens: Tensor) -> Tensor:
    """The logits from Megatron. A layer's weights take no memory until they are filled, just before it runs."""
    assert folder.manifest
    config = resolve(Config.from_settings({"model.path": str(folder.path), "model.dtype": "float32"}), on_gpus=False)
    cpu = torch.device("cpu")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    tied = folder.architecture.hf.tie_word_embeddings and not folder.has_value_head
    (model,) = build_chunks(folder.architecture, config.model, create_groups(config, config.parallel, cpu), tied)
    if folder.has_value_head:
        ValueHead(0, 0, folder.value_bins).attach(model)
    shards, rows = {shard.parameter: shard for shard in shards_of(model)}, {row.key: row for row in folder.rows}
    exported_as = folder.manifest["dtype"]

    def fill(module: Module) -> None:
        for shard in map(shards.__getitem__, module.parameters()):
            whole = folder.weights.read(shard.key)
            whole = whole.to(rows[shard.key].dtype_in(exported_as)) if exported_as else whole
            shard.fill(shard.parameter, whole.__getitem__)

    def head(hidden_states: Tensor, **_: Any) -> Tensor:
        layer = model.embedding.word_embeddings if tied else model.output_layer
        return F.linear(hidden_states[:, 0], layer.weight, getattr(layer, "bias", None))

    _load_one_at_a_time(list(model.decoder.layers), fill)
    for module in (model.embedding, model.decoder.final_norm, model.output_layer):
        fill(module)
    sequences = PackedSequences.of([tokens.shape[1]], cpu)
    return model.eval()(tokens, None, None, packed_seq_params=sequences, output_processor=head)


def _load_one_at_a_time(layers: list[Module], prepare: Callable[[Any], Any]) -> None:
    """Add hooks that prepare each layer just before its only forward pass, and free its weights afterwards."""

    def before(layer: Module, *_: Any) -> None:
        prepare(layer)

    def after(layer: Module, *_: Any) -> None:
        for parameter in layer.parameters():
            parameter.data = torch.empty(0)

    for layer in layers:
        layer.register_forward_pre_hook(before)
        layer.register_forward_hook(after)
