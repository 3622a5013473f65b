"""Tiny random models with real tokenizers, and the settings of a tiny run."""

import json
from copy import deepcopy

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL_TOKENS = ["<s>", "</s>", "<|endoftext|>"]
BOS, EOS = 256, 257
# Three different sizes: 259 tokens, 283 embedding rows, and 320 or 384 rows once Megatron has padded them.
TOKENS, EMBEDDING_ROWS = 259, 283
# So many, that a random model ends some of its responses and runs into the limit with others.
STOP_TOKENS = [*range(200, 230), EOS]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 500.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [2, 1, 1],
    },
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SIGMOID_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "routed_scaling_factor": 2.5,
}
LATENT_ATTENTION = {
    "num_key_value_heads": 8,
    "q_lora_rank": 24,
    "kv_lora_rank": 16,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "n_group": 2,
    "topk_group": 1,
}
VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}

REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return sum(character.islower() for character in solution_str) / max(1, len(solution_str))
"""


def make_tokenizer(template=TEMPLATE, adds_bos=True):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    if adds_bos:
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def make_model(
    folder, family="qwen3", tied=True, seed=0, dtype=torch.float32, loader=transformers.AutoModelForCausalLM, **changes
):
    settings = {
        "vocab_size": EMBEDDING_ROWS,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "initializer_range": 0.08,
        "tie_word_embeddings": tied,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }
    torch.manual_seed(seed)
    if family == "glm4_moe":
        settings |= SIGMOID_EXPERTS
    elif family == "deepseek_v3":
        del settings["head_dim"]
        settings |= SIGMOID_EXPERTS | LATENT_ATTENTION
    elif "_moe" in family:
        del settings["intermediate_size"]
        settings |= EXPERTS | ({"shared_expert_intermediate_size": 64} if "qwen3_5" in family else {})
    if family in ("qwen3_5", "qwen3_5_moe"):
        # The outer config decides whether the embeddings are tied, so the inner one may well disagree.
        text = settings | DELTA_NET | changes | {"tie_word_embeddings": False}
        nested = {"text_config": text, "vision_config": dict(VISION), "tie_word_embeddings": tied}
        model = transformers.AutoModelForImageTextToText.from_config(
            transformers.AutoConfig.for_model(family, **nested)
        )
    else:
        settings |= deepcopy(DELTA_NET) if family.startswith("qwen3_5") else {}
        model = loader.from_config(transformers.AutoConfig.for_model(family, **settings | deepcopy(changes)))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up between them
            parameter.data += 0.1 * torch.randn_like(parameter)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer += 0.1 * torch.randn_like(buffer)
    if model.can_generate():
        model.generation_config.eos_token_id = STOP_TOKENS
    model.to(dtype).save_pretrained(folder, save_original_format=not family.startswith("qwen3_5_moe"))  # as released
    make_tokenizer().save_pretrained(folder)
    return folder


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def overrides(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def run_settings(folder, model):
    """Five prompts at two a step, so that every other epoch ends inside a batch."""
    prompts = [{"prompt": f"Say {'la' * n}", "answer": n} for n in range(5)]
    (folder / "reward.py").write_text(REWARD)
    return {
        "run.dir": folder / "run",
        "run.steps": 3,
        "run.save_rollouts": True,
        "run.keep_best": False,  # or which checkpoints are left would depend on a random model's scores
        "model.path": model,
        "model.dtype": "float32",
        "parallel.data": 1,
        "data.train": write_jsonl(folder / "train.jsonl", prompts),
        "data.eval": write_jsonl(folder / "heldout.jsonl", prompts[:2]),
        "task.reward": f"{folder / 'reward.py'}:compute_score",
        "rollout.engine": "transformers",
        "rollout.prompts_per_step": 2,
        "rollout.samples_per_prompt": 4,
        "rollout.max_response_tokens": 10,
        "actor.lr": 1e-3,
        "actor.lr_warmup_steps": 0,
        "critic.lr": 1e-3,
        "critic.lr_warmup_steps": 0,
        "critic.only_steps": 1,
        "eval.every": 2,
        "eval.samples_per_prompt": 2,
    }
