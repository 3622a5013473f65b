"""The sizes of released models, and tiny models in the forms in which those are stored."""

import base64
import json
from itertools import product

import torch
from safetensors.torch import load_file, save_file

from support import tiny
from support.model_folders import edit_json

_DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "n_routed_experts": 256,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": {
        "type": "yarn",
        "factor": 40,
        "original_max_position_embeddings": 4096,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
    "quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
}
_MOONSHOT = {"vocab_size": 163840, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
_MOONSHOT["num_nextn_predict_layers"] = 0
# Only the fields that decide a size, and that differ from transformers' defaults.
CONFIGS = {
    "DeepSeek-V3": _DEEPSEEK_V3,
    "Kimi-K2": _DEEPSEEK_V3
    | _MOONSHOT
    | {"model_type": "kimi_k2", "num_attention_heads": 64, "num_key_value_heads": 64, "n_routed_experts": 384},
    "Moonlight-16B-A3B": _MOONSHOT
    | {"model_type": "deepseek_v3", "hidden_size": 2048, "intermediate_size": 11264, "moe_intermediate_size": 1408}
    | {"num_hidden_layers": 27, "num_attention_heads": 16, "num_key_value_heads": 16, "q_lora_rank": None}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6},
    "GLM-4.5-Air": {"model_type": "glm4_moe", "attention_bias": True, "head_dim": 128, "num_nextn_predict_layers": 1},
}
# As published, without the multi-token prediction layer and the FP8 scales.
PARAMETERS = {
    "DeepSeek-V3": 671_026_419_200,
    "Kimi-K2": 1_026_408_232_448,
    "Moonlight-16B-A3B": 15_960_111_936 - 27 * 64,  # the published count has 64 numbers a layer that are no weights
    "GLM-4.5-Air": 106_852_251_264,
}
# It uses the syntax that Kimi's does: a script, and the intersection of two classes.
PATTERN = [r"\p{Han}+", r" ?\p{Lu}*[\p{Ll}\p{Lo}&&[^\p{Han}]]+", r"\p{N}{1,3}", r"\s+(?!\S)", r"[\s\S]"]


def with_mtp_layer(folder):
    """A third layer after a tiny model's two, with some of the tensors that only such a layer has."""
    tensors = load_file(folder / "model.safetensors")
    mtp = {
        name.replace(".layers.1.", ".layers.2."): -tensor for name, tensor in tensors.items() if ".layers.1." in name
    }
    mtp["model.layers.2.shared_head.head.weight"] = -tensors["model.embed_tokens.weight"]
    save_file(tensors | mtp, folder / "model.safetensors", {"format": "pt"})
    return folder


def quantize(folder, block=(20, 24)):
    """Store the projections in FP8, block by block. Returns the tensors that the folder then stands for."""
    meant = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    stored = dict(meant)
    for name in (name for name in meant if "_proj" in name and meant[name].ndim > 1):
        weight = meant[name].float()
        counts = [-(-size // side) for size, side in zip(weight.shape[-2:], block, strict=True)]
        scales = stored[f"{name}_scale_inv"] = torch.empty(*weight.shape[:-2], *counts)
        stored[name], meant[name] = weight.to(torch.float8_e4m3fn), weight.bfloat16()
        for *expert, row, column in product(*map(range, scales.shape)):
            rows, columns = (slice(n * side, (n + 1) * side) for n, side in zip((row, column), block, strict=True))
            place = (*expert, rows, columns)
            scale = scales[(*expert, row, column)] = weight[place].abs().max() / 448
            stored[name][place] = (weight[place] / scale).to(torch.float8_e4m3fn)
            meant[name][place] = stored[name][place].float() * scale
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    settings = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return meant


def as_kimi(folder):
    """With a model type that transformers lacks, a tiktoken vocabulary, and code that must never run."""
    classes = {"AutoConfig": "modeling_deepseek.Config", "AutoModelForCausalLM": "modeling_deepseek.Model"}
    edit_json(folder / "config.json", model_type="kimi_k2", auto_map=classes)
    (folder / "modeling_deepseek.py").write_text("raise SystemExit('it ran')")
    (folder / "tokenization_kimi.py").write_text(
        f"raise SystemExit('it ran')\nclass T:\n pat_str = '|'.join({PATTERN})"
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tiktoken.model").write_bytes(b"".join(base64.b64encode(bytes([n])) + b" %d\n" % n for n in range(256)))
    added = {256 + n: {"content": token, "special": True} for n, token in enumerate(tiny.SPECIAL_TOKENS)}
    settings = {"bos_token": "<s>", "eos_token": "</s>", "added_tokens_decoder": added}
    settings |= {"tokenizer_class": "T", "auto_map": {"AutoTokenizer": ["tokenization_kimi.T", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
