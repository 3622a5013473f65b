"""Reading, editing and converting model folders."""

import json

import pytest
import torch
from safetensors.torch import load_file

from megatron_easyppo.commands.convert import compare_logits
from megatron_easyppo.weights.convert import convert
from megatron_easyppo.weights.folder import ModelFolder


def tensors_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def convert_and_verify(world, source, destination, critic=False, fault=None):
    torch.distributed.destroy_process_group()  # the comparison makes its own
    world.wait_for_all = lambda: None
    with pytest.MonkeyPatch.context() as patch:
        if fault:
            fault(patch)
        convert(ModelFolder(source, critic), destination, compare_logits)
