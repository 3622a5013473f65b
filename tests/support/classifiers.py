"""Tiny random reward models, and the scores that plain transformers gives with them."""

import torch
import transformers
from tokenizers import processors

from support import tiny

# Like most real templates, it writes the BOS token itself and closes each message with the EOS token.
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
PAD = 258
ENCODERS = ("bert", "roberta", "xlm-roberta", "deberta-v2", "electra", "modernbert", "fnet")
_OWN_SETTINGS = {
    "qwen3_moe": tiny.EXPERTS,
    "deepseek_v3": tiny.SIGMOID_EXPERTS | tiny.LATENT_ATTENTION | {"num_key_value_heads": 2, "head_dim": 8},
    "gemma2": {"sliding_window": 16},
    "deberta-v2": {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "pooler_hidden_size": 64},
    "modernbert": {"cls_token_id": tiny.BOS, "sep_token_id": tiny.EOS, "local_attention": 16},
}


def make_classifier(folder, family="llama", template=TEMPLATE, seed=0, **changes):
    """`changes` go to its config. An encoder has no chat template, and takes a pair of texts."""
    settings = {
        "vocab_size": tiny.EMBEDDING_ROWS,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "max_position_embeddings": 512,
        "initializer_range": 0.15,
        "num_labels": 1,
        "bos_token_id": tiny.BOS,
        "eos_token_id": tiny.EOS,
        "pad_token_id": PAD,
    }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **settings | _OWN_SETTINGS.get(family, {}) | changes)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    (_pair_tokenizer() if family in ENCODERS else tiny.make_tokenizer(template)).save_pretrained(folder)
    return folder


def _pair_tokenizer():
    backend = tiny.make_tokenizer().backend_tokenizer
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", pair="<s> $A </s> $B:1 </s>:1", special_tokens=[("<s>", tiny.BOS), ("</s>", tiny.EOS)]
    )
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names)


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


@torch.no_grad()
def plain_scores(folder, conversations):
    """One conversation at a time, as a reward model's card shows it."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    scores = []
    for messages in conversations:
        if tokenizer.chat_template:
            inputs = tokenizer.apply_chat_template(messages, return_tensors="pt")
        else:
            *earlier, answer = (message["content"] for message in messages)
            inputs = tokenizer("\n\n".join(earlier), answer, return_tensors="pt")
        scores.append(model(**inputs).logits.item())
    return scores
