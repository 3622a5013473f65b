"""Speculative decoding with a model's MTP head. vLLM can load that on a CPU, but drafts only on a GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import tiny
from support.launching import refusal_of
from support.ranks import config_from
from support.tiny import read_jsonl
from support.whole_runs import assert_each_step_sampled_from_the_last_update

from megatron_easyppo.sampling.vllm.command import server_command, server_environment
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.sampling.vllm.speculation import write_draft
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder

SPECULATING = {"rollout.engine": "vllm", "rollout.speculative_tokens": 2, "model.dtype": "bfloat16"}

# As a server's worker loads the head, from the server's own command line.
LOAD_THE_HEAD = """
import sys, torch
from vllm.config import VllmConfig, replace, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.utils import get_draft_load_config
from vllm.utils.argparse_utils import FlexibleArgumentParser

folder, *words = sys.argv[1:]
VllmConfig._validate_model_runner = lambda _: None  # which refuses to draft on a CPU
arguments, _ = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_known_args(["--model", *words])
config = AsyncEngineArgs.from_cli_args(arguments).create_engine_config()
assert (config.speculative_config.method, config.speculative_config.num_speculative_tokens) == ("mtp", 2)
with set_current_vllm_config(config):
    init_distributed_environment(1, 0, f"file://{folder}/rendezvous", 0, "gloo")
    initialize_model_parallel()
    for_the_draft = replace(config, load_config=get_draft_load_config(config))
    head = get_model(vllm_config=for_the_draft, model_config=config.speculative_config.draft_model_config)
    inputs = torch.eye(128, dtype=torch.bfloat16)
    loaded = {"mtp.fc.weight": head.model.fc(inputs).T, "mtp.norm.weight": head.model.norm.weight}
    torch.save({name: tensor.detach().clone() for name, tensor in loaded.items()}, f"{folder}/loaded")
"""


def model_with_an_mtp_head(folder):
    """The policy's layers add little to a token's embedding, and the head passes on the newest token's alone.

    So the head nearly predicts as the policy does, provided that it has its own weights and the policy's embedding.
    """
    tiny.make_model(folder, "qwen3_5", tied=False, linear_key_head_dim=128, linear_value_head_dim=128)
    tensors = load_file(folder / "model.safetensors")
    for name in tensors:
        tensors[name] *= 0.05 if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    tensors["lm_head.weight"] *= 4  # peaked, so that a random head is seldom right
    last_layer, norm = "model.language_model.layers.1.", tensors["model.language_model.norm.weight"]
    head = {
        name.replace(last_layer, "mtp.layers.0."): own.clone() for name, own in tensors.items() if last_layer in name
    }
    head |= {f"mtp.pre_fc_norm_{name}.weight": torch.zeros_like(norm) for name in ("embedding", "hidden")}
    head |= {"mtp.norm.weight": norm.clone(), "mtp.fc.weight": torch.eye(len(norm), 2 * len(norm))}
    save_file(tensors | head, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["text_config"]["mtp_num_hidden_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.vllm
@pytest.mark.slow
def test_vllm_loads_the_heads_real_weights_even_for_a_converted_model(tmp_path, vllm_environment):
    convert(ModelFolder(model_with_an_mtp_head(tmp_path / "hf")), tmp_path / "converted")
    write_draft(model := ModelFolder(tmp_path / "converted"), tmp_path / "draft")
    server, config = Server("", "", 0, 1, Path(), 1), config_from(SPECULATING)
    command = server_command(server, config, model, "files", on_gpu=False, draft=tmp_path / "draft")
    script = [sys.executable, "-c", LOAD_THE_HEAD, tmp_path, *command[command.index("serve") + 1 :]]
    subprocess.run(script, env=vllm_environment | server_environment([], "files"), check=True)
    stored = load_file(tmp_path / "hf/model.safetensors")
    for name, loaded in torch.load(tmp_path / "loaded").items():
        assert torch.equal(loaded, stored[name].to(loaded.dtype))


@pytest.mark.gpu
def test_the_head_drafts_and_the_logprobs_stay_the_policys(tmp_path):
    pytest.importorskip("vllm")
    settings = tiny.run_settings(tmp_path, model_with_an_mtp_head(tmp_path / "model")) | SPECULATING
    assert_each_step_sampled_from_the_last_update(settings | {"rollout.replicas": 1}, None, 0.03)
    assert read_jsonl(settings["run.dir"] / "metrics.jsonl")[1]["rollout/draft_acceptance_rate"] > 0.1


def test_speculation_without_an_mtp_head_is_refused(settings):
    assert "has no such tensors" in refusal_of(settings | SPECULATING)
