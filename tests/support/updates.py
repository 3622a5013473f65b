"""Records each optimizer step on real ranks, and checks the steps against torch's AdamW.

Adam divides a gradient by its own size, so it turns the rounding error of a gradient near zero into a step as large as
the learning rate. Two correct trainers therefore drift apart. The tests never let them: the reference computes each
gradient from the recorded weights, and each step is checked from the recorded gradient.
"""

import pickle
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist


@dataclass
class Update:
    """One optimizer step. Each field holds the whole tensors that train, under their Hugging Face names."""

    gradient: dict  # before clipping
    weights: dict  # after the step
    adapters: dict  # before the step


def whole_weights(network):
    """Only those that train. An expert's gate and up projections have one A, which is listed under the gate's name."""
    keys = [None] * dist.get_world_size()
    dist.all_gather_object(keys, {shard.key for shard in network.trained_shards})
    whole = {key: network.shards.gather(key).to("cpu", torch.float32, copy=True) for key in sorted(set().union(*keys))}
    named = {name: part for row in network.rows if row.key in whole for name, part in row.split(whole[row.key]).items()}
    for adapter in network.adapters.values():
        for name, a, b in adapter.by_target(*(whole[key] for key in adapter.keys)):
            named[name.replace(".weight", ".lora_B.weight")] = b
            if not (".experts." in name and "up_proj" in name):
                named[name.replace(".weight", ".lora_A.weight")] = a
    return named


def whole_gradient(optimizer):
    """Gather the gradient in the weights' place. A data-parallel rank holds the reduced gradient of its span only."""
    network, saved = optimizer.network, []
    for shard in network.trained_shards:
        gradient = torch.zeros_like(shard.parameter.main_grad)
        if share := optimizer.shares.get(shard.parameter):
            gradient.view(-1)[share.span] = shard.parameter.main_grad.view(-1)[share.span]
        dist.all_reduce(gradient, group=optimizer.replicas(shard))
        saved.append(shard.parameter.detach().clone())
        shard.parameter.detach().copy_(gradient)
    whole = whole_weights(network)
    for shard, weights in zip(network.trained_shards, saved, strict=True):
        shard.parameter.detach().copy_(weights)
    return whole


def watch_updates(optimizer, receive):
    """Call `receive(update)` after each of the optimizer's steps. Every rank must watch."""
    step = optimizer.step

    def step_and_report(*arguments):
        gradient = whole_gradient(optimizer)
        before = whole_weights(optimizer.network) if optimizer.network.adapters else {}
        norm = step(*arguments)
        adapters = {name: tensor for name, tensor in before.items() if ".lora_" in name}
        receive(Update(gradient, whole_weights(optimizer.network), adapters))
        return norm

    optimizer.step = step_and_report


def save_updates(job):
    """Make a job write its updates into its run folder. Pass this to `train` as `prepare`."""
    folder = Path(job.config.run.dir, "updates")
    folder.mkdir(exist_ok=True)

    def save(optimizer, update):
        if job.world.is_leader:
            (folder / f"{optimizer.name}_{optimizer.adam_steps:06}").write_bytes(pickle.dumps(update))

    for model in filter(None, (job.actor, job.critic)):
        watch_updates(model.optimizer, partial(save, model.optimizer))


def load_updates(run):
    """Return what `save_updates` wrote, as a list for each model."""
    return {
        name: [pickle.loads(path.read_bytes()) for path in sorted(Path(run, "updates").glob(f"{name}_*"))]
        for name in ("actor", "critic")
    }


def assert_adamw_steps(name, initial_weights, updates, options):
    """Each update must be the step that torch's AdamW takes from the same weights with the same gradients."""
    weights = {key: tensor.detach().clone() for key, tensor in initial_weights.items()}
    betas = (options.adam_beta1, options.adam_beta2)
    adamw = torch.optim.AdamW(weights.values(), options.lr, betas, weight_decay=options.weight_decay)
    for number, update in enumerate(updates, 1):
        for key, tensor in weights.items():
            tensor.grad = update.gradient[key].clone()
        torch.nn.utils.clip_grad_norm_(weights.values(), options.max_grad_norm)
        adamw.step()
        # The bounds are a ten-thousandth of a step, and the last bits of a weight. Weight decay alone exceeds them.
        torch.testing.assert_close(
            update.weights,
            weights,
            atol=1e-4 * options.lr,
            rtol=4 * torch.finfo(torch.float32).eps,
            msg=lambda error, number=number: f"The {name}'s optimizer step {number} is not AdamW's. {error}",
        )
        for key, tensor in weights.items():
            tensor.copy_(update.weights[key])
