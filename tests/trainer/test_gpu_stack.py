"""Transformer Engine, FP8 and vLLM's GPU transports: all that a CPU can check, and then the rest on GPUs."""

import base64
import json
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from support.batches import to_batch, uneven_responses
from support.ranks import build_models, check_model, cli, config_from, layout, on_ranks, train, unresolved_config
from support.runs import SCHEDULE, STEPS, final_state

from megatron_easyppo.cluster import hardware
from megatron_easyppo.commands import starting_models
from megatron_easyppo.errors import UserError
from megatron_easyppo.sampling.vllm import transports
from megatron_easyppo.sampling.vllm.command import server_command, server_environment
from megatron_easyppo.sampling.vllm.server import Server
from megatron_easyppo.trainer import fp8
from megatron_easyppo.trainer.packing import MicroBatches, Split
from megatron_easyppo.weights.folder import ModelFolder

AMPERE, ADA, HOPPER, BLACKWELL, DESKTOP_BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0), (12, 0)
BF16 = {"model.dtype": "bfloat16"}
BUCKET = {"a.weight": torch.ones(2, 3, dtype=torch.bfloat16), "b.bias": torch.ones(5)}


@pytest.mark.parametrize(
    ("gpu", "cuda", "usable"),
    [
        (AMPERE, (13, 0), "none"),
        (ADA, (13, 0), "delayed, tensorwise"),
        (HOPPER, (12, 8), "delayed, tensorwise"),
        (HOPPER, (13, 0), "delayed, tensorwise, blockwise"),
        (BLACKWELL, (13, 0), "delayed, tensorwise, blockwise, mxfp8"),
        (DESKTOP_BLACKWELL, (13, 0), "delayed, tensorwise, blockwise"),
    ],
)
def test_a_recipe_is_refused_on_a_gpu_that_lacks_it(gpu, cuda, usable):
    for recipe in fp8.RECIPES:
        if recipe in usable:
            fp8.check_hardware(recipe, gpu, cuda)
        else:
            with pytest.raises(UserError, match=f"Recipes that run here: {usable}$"):
                fp8.check_hardware(recipe, gpu, cuda)


def chosen(monkeypatch, gpus, installed, settings):
    monkeypatch.setattr(hardware, "find_spec", lambda name: installed or name == "vllm" or None)
    config = hardware.resolve_for_node(unresolved_config({"model.dtype": "null"} | settings), gpus)
    hardware.check_node(config, gpus)
    return config


@pytest.mark.parametrize(
    ("gpus", "installed", "settings", "transformer_engine", "offload"),
    [
        (8, True, {}, True, True),
        (8, True, {"model.fp8": "blockwise", "rollout.placement": "separate"}, True, False),
        (8, True, {"model.dtype": "float32", "model.offload": False}, False, False),
        (8, False, {}, False, True),
        (0, True, {}, False, False),
    ],
)
def test_what_the_hardware_chooses(monkeypatch, gpus, installed, settings, transformer_engine, offload):
    model = chosen(monkeypatch, gpus, installed, settings).model
    assert (model.transformer_engine, model.offload) == (transformer_engine, offload)


@pytest.mark.parametrize(
    ("gpus", "installed", "settings", "message"),
    [
        (8, False, {"model.fp8": "delayed"}, "model.fp8 needs Transformer Engine, but it is not installed"),
        (8, True, {"model.fp8": "delayed", "model.transformer_engine": False}, "model.transformer_engine is false"),
        (8, True, {"model.fp8": "delayed", "model.dtype": "float32"}, "needs model.dtype=bfloat16"),
        (0, True, {"model.transformer_engine": True}, "there is no GPU"),
        (0, True, {"rollout.fp8": "per_block", "rollout.engine": "vllm"}, "rollout.fp8 needs a GPU"),
    ],
)
def test_what_the_hardware_refuses(monkeypatch, gpus, installed, settings, message):
    with pytest.raises(UserError, match=message):
        chosen(monkeypatch, gpus, installed, settings)


def test_a_recipe_that_the_gpu_lacks_is_refused_before_the_model_is_read(monkeypatch):
    monkeypatch.setattr(starting_models, "fp8_hardware", lambda: (HOPPER, (13, 0)))
    with pytest.raises(UserError, match="needs a data-centre Blackwell"):
        starting_models.open_actor(config_from({"model.fp8": "mxfp8"}), on_gpus=True)


@pytest.mark.parametrize(("gpu", "refused"), [(HOPPER, True), (AMPERE, False)])
def test_gated_delta_net_is_refused_on_hopper_without_tilelang(monkeypatch, tmp_path, gpu, refused):
    monkeypatch.setattr(starting_models, "find_spec", lambda name: name == "fla" or None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
    config = config_from({"model.path": tiny.make_model(tmp_path, "qwen3_5")})
    with pytest.raises(UserError, match="need tilelang") if refused else nullcontext():
        starting_models.open_actor(config, on_gpus=True)


def test_experts_that_vllm_would_pad_to_whole_blocks_are_refused(tmp_path):
    model = tiny.make_model(tmp_path, "qwen3_moe", moe_intermediate_size=128)
    check_model(model, {"rollout.fp8": "per_block"})
    with pytest.raises(UserError, match="part of an expert is 64 wide"):
        check_model(model, {"rollout.fp8": "per_block", "rollout.tensor_parallel": 2})


def test_widths_that_a_recipe_cannot_multiply_are_refused(model):
    check_model(model, {"model.fp8": "tensorwise", "parallel.tensor": 2})
    with pytest.raises(UserError, match="down_proj has 48 inputs"):
        check_model(model, {"model.fp8": "mxfp8", "parallel.tensor": 2})


@pytest.mark.parametrize(("recipe", "share"), [("delayed", 16), ("tensorwise", 16), ("blockwise", 128), ("mxfp8", 32)])
def test_each_ranks_share_of_a_micro_batch_is_aligned_even_when_it_is_empty(recipe, share):
    batch = to_batch(uneven_responses())
    for episodes in (batch.episode_mask(), ~batch.episode_mask()):
        for micro in MicroBatches(
            batch, episodes, Split(24, token_multiple=fp8.token_multiple(recipe, 2)), torch.device("cpu")
        ):
            assert len(micro.tokens) == sum(micro.lengths) > 0 == len(micro.tokens) % (2 * share)


def megatron_configs(world, folder):
    from megatron_easyppo.trainer.build import _transformer_config
    from megatron_easyppo.trainer.groups import create_groups

    architecture, found = ModelFolder(folder).architecture, {}
    for recipe in fp8.RECIPES:
        config = config_from(BF16 | layout(2, 2) | {"model.transformer_engine": True, "model.fp8": recipe})
        megatron = _transformer_config(architecture, config.model, create_groups(config, config.parallel, world.device))
        assert megatron.transformer_impl == "transformer_engine" and not megatron.fp8_output_proj
        found[megatron.fp8_recipe] = megatron.fp8
    return found


def test_megatron_accepts_every_recipe(model):
    formats = {"delayed": "hybrid", "tensorwise": "hybrid", "blockwise": "e4m3", "mxfp8": "e4m3"}
    assert on_ranks(4, megatron_configs, model) == formats


def load_into_transformer_engine(world, checkpoint, destination, gpu, parallel):
    """Transformer Engine's layers can be built on a CPU that pretends to be `gpu`, though they cannot be run."""
    import transformer_engine.pytorch  # noqa: F401 (before torch pretends to have a GPU)

    from megatron_easyppo.trainer import cpu

    cpu.activate()
    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda *_: gpu
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=gpu[0], minor=gpu[1])
    config = config_from(BF16 | parallel | {"model.transformer_engine": True, "model.offload": True})
    models = build_models(world, checkpoint, config)
    torch.cuda.is_available = lambda: False
    for optimizer in (model.optimizer for model in models):
        assert type(next(iter(optimizer.shares.values())).adam).__module__.startswith("transformer_engine")
        assert any(
            "linear_qkv.layer_norm_weight" in name for name, _ in optimizer.network.modules[0].named_parameters()
        )
        assert not any("local_experts" in name for name, _ in optimizer.network.modules[0].named_parameters())
        optimizer.restore(checkpoint / optimizer.name, ModelFolder(checkpoint).manifest[optimizer.name])
        optimizer.snapshot()(destination / optimizer.name)


@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine: run `make install-gpu`")
@pytest.mark.parametrize(
    ("family", "gpu", "parallel"),
    [("qwen3", HOPPER, layout(2)), ("qwen3", AMPERE, layout(2)), ("qwen3_5_moe", HOPPER, layout(2, expert=2))],
    ids=str,
)
def test_a_checkpoint_passes_through_transformer_engines_layers_and_adam_unchanged(tmp_path, family, gpu, parallel):
    """It needs no GPU and has no `gpu` mark: `gpu` is only the compute capability that the ranks pretend to have."""
    settings = tiny.run_settings(tmp_path, tiny.make_model(tmp_path / "model", family)) | SCHEDULE
    train(settings)
    unbroken = settings["run.dir"]
    name = f"checkpoints/step_{STEPS:06}"
    shutil.copytree(unbroken / name, tmp_path / name, ignore=shutil.ignore_patterns("*.distcp", ".metadata"))
    on_ranks(2, load_into_transformer_engine, unbroken / name, tmp_path / name, gpu, parallel, gpu_libraries=True)
    torch.testing.assert_close(final_state(tmp_path), final_state(unbroken), atol=0, rtol=0)


@pytest.mark.vllm
@pytest.mark.usefixtures("vllm_environment")
class TestAgainstVllmsOwnTypes:
    def test_nccl_bodies(self):
        from vllm.distributed.weight_transfer import nccl_common, nccl_engine

        rendezvous = {"nccl_unique_id_b64": base64.b64encode(bytes(range(128))).decode()}
        places = [nccl_common.NCCLWeightTransferInitInfo(**b) for b in transports.group_places(rendezvous, [2, 1, 4])]
        assert [(place.rank_offset, place.world_size, place.packed) for place in places] == [
            (n, 8, False) for n in (1, 3, 4)
        ]
        assert places[0].nccl_unique_id_bytes == bytes(range(128))
        update = nccl_engine.NCCLWeightTransferUpdateInfo(**json.loads(json.dumps(transports.describe(BUCKET))))
        assert [getattr(torch, name) for name in update.dtype_names] == [torch.bfloat16, torch.float32]
        assert (update.names, update.shapes, update.src) == (list(BUCKET), [[2, 3], [5]], 0)

    def test_ipc_bodies(self, monkeypatch):
        from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferInitInfo, IPCWeightTransferUpdateInfo

        handles = [[{gpu: (gpu, name)} for name in BUCKET] for gpu in ("first", "second")]
        body = json.loads(json.dumps(transports.ipc_update(BUCKET, handles)))
        key = "VLLM_ALLOW_INSECURE_SERIALIZATION"
        monkeypatch.setenv(key, server_environment([], "nccl")[key])
        with pytest.raises(ValueError, match="Refusing to deserialize"):
            IPCWeightTransferUpdateInfo(**body)
        monkeypatch.setenv(key, server_environment([], "ipc")[key])
        expected = [{"first": ("first", name), "second": ("second", name)} for name in BUCKET]
        assert IPCWeightTransferUpdateInfo(**body).ipc_handles == expected and not IPCWeightTransferInitInfo().packed

    def test_fp8_spares_the_router_and_the_delta_nets_gates_and_sequences_are_limited(self, tmp_path, vllm_environment):
        model = ModelFolder(tiny.make_model(tmp_path, "qwen3_5_moe"))
        config = config_from(BF16 | {"rollout.fp8": "per_tensor"})
        command = server_command(
            Server("", "127.0.0.1", 1, 1, Path(), 1), config, model, "ipc", True, most_sequences=77
        )
        parse = subprocess.run(
            [sys.executable, "-c", RESOLVE, json.dumps(command[4:])],
            env=vllm_environment,
            capture_output=True,
            text=True,
        )
        assert parse.stdout.splitlines()[-1:] == ["77 mlp.gate linear_attn.in_proj_ba"], parse.stderr

    def test_the_makefile_asks_for_flashinfers_kernels_in_a_way_that_needs_no_gpu(self):
        makefile = (Path(__file__).parents[2] / "Makefile").read_text()
        line = re.search(r"^\t(.*download-kernels)", makefile, re.MULTILINE)[1]
        command = f"{line.replace('$(BIN)', str(Path(sys.executable).parent))} --dry-run"
        assert "flashinfer-cubin" in subprocess.check_output(command, shell=True, text=True)

    def test_the_command_for_gpus(self, model, vllm_environment):
        """In a process of its own, as vLLM's parser needs a platform."""
        commands = [
            server_command(
                Server("", "127.0.0.1", 1, 2, Path(), 1),
                config_from(BF16 | settings),
                ModelFolder(model),
                transport,
                True,
            )[4:]
            for transport, settings in [
                ("ipc", {"model.offload": True, "rollout.fp8": "per_block"}),
                ("ipc", {"rollout.fp8": "per_channel"}),
                ("nccl", {"rollout.placement": "separate", "rollout.fp8": "per_tensor"}),
            ]
        ]
        parse = subprocess.run(
            [sys.executable, "-c", PARSE, json.dumps(commands)], env=vllm_environment, capture_output=True, text=True
        )
        assert parse.stdout.splitlines()[-3:] == [
            "IPCWeightTransferEngine fp8_per_block 0.8 True",
            "IPCWeightTransferEngine fp8_per_channel 0.35 True",
            "NCCLWeightTransferEngine fp8_per_tensor 0.9 False",
        ], parse.stderr


RESOLVE = """
import json, sys
from vllm.config.quantization import resolve_quantization_config
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.quantization.online.base import should_ignore_layer
from vllm.utils.argparse_utils import FlexibleArgumentParser

given = make_arg_parser(FlexibleArgumentParser()).parse_args(json.loads(sys.argv[1]))
resolved = resolve_quantization_config(given.quantization, given.quantization_config)
assert resolved.linear and resolved.moe
fused = {"in_proj_ba": ["in_proj_b", "in_proj_a"], "gate_up_proj": ["gate_proj", "up_proj"]}
layers = ["mlp.gate", "mlp.shared_expert.gate_up_proj", "mlp.experts", "linear_attn.in_proj_ba", "linear_attn.out_proj"]
spared = [name for name in layers if should_ignore_layer(f"model.layers.3.{name}", resolved.ignore, fused, True)]
print(given.max_num_seqs, *spared)
"""
PARSE = """
import json, sys
from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.layers.quantization import QUANTIZATION_METHODS
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
for given in [parser.parse_args(words) for words in json.loads(sys.argv[1])]:
    assert given.quantization in QUANTIZATION_METHODS
    receiver = WeightTransferEngineFactory._registry[given.weight_transfer_config.backend]().__name__
    print(receiver, given.quantization, given.gpu_memory_utilization, given.enable_sleep_mode)
"""


@pytest.mark.gpu
@pytest.mark.timeout(3600)
def test_verify_passes_on_this_machines_gpus(tmp_path):
    """Transformer Engine, each FP8 recipe, NCCL, CUDA IPC, offloading and resuming, as far as each is installed."""
    table = cli("verify", tmp_path, timeout=3500).stdout
    print(table)
    assert re.search(r"^pass  NCCL", table, re.MULTILINE) and "needs a GPU" not in table
