"""Training in one process on transformers, one sequence at a time. It shares no code with the package."""

import re
import statistics
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace

import torch
import transformers

from support import formulas
from support.tiny import EXPERTS, TOKENS
from support.updates import assert_adamw_steps


@dataclass
class Response:
    segments: list  # of (tokens, action mask)
    group: int
    reward: float
    truncated: bool
    sampler_logprobs: list | None = None
    turn_rewards: dict = field(default_factory=dict)  # by action; `reward` includes them
    places: list | None = None  # for an agent, each action's time in its episode and the name of its trajectory
    experts: dict = field(default_factory=dict)  # by segment, [tokens before its last action, layers, chosen experts]

    @property
    def timeline(self):
        return self.places or [(action, 0) for action in range(self.actions)]

    @property
    def final_action(self):
        return self.timeline.index(max(self.timeline))

    @property
    def action_rewards(self):
        rewards = [self.turn_rewards.get(action, 0.0) for action in range(self.actions)]
        rewards[self.final_action] = 0.0
        rewards[self.final_action] = self.reward - sum(rewards)
        return rewards

    def sequence_of(self, action):
        """The actions of its segment."""
        start = 0
        for _, mask in self.segments:
            if action < start + sum(mask):
                return range(start, start + sum(mask))
            start += sum(mask)

    @property
    def actions(self):
        return sum(sum(mask) for _, mask in self.segments)


def saved_responses(lines, samples_per_prompt):
    """From a run's rollouts/step_*.jsonl. A failed episode has a null reward and is skipped, as is an empty group."""
    responses = []
    group_numbers = {}
    for index, line in enumerate(lines):
        if line["reward"] is None:
            continue
        group = group_numbers.setdefault(index // samples_per_prompt, len(group_numbers))
        parts = [line, *line["later_segments"]]
        segments = [
            (p["prompt_tokens"] + p["response_tokens"], [0] * len(p["prompt_tokens"]) + p["action_mask"]) for p in parts
        ]
        logprobs, rewards = ([number for part in parts for number in part[key]] for key in ("logprobs", "rewards"))
        outcome = line["reward"], line["truncated"]
        responses.append(Response(segments, group, *outcome, logprobs, dict(enumerate(rewards)), _places(parts)))
    return responses


def _places(parts):
    if "turn_numbers" not in parts[0]:  # saved in format version 1, which has no agents
        return None
    places, trajectory = [], 0
    for part in parts:
        trajectory += not part["is_continuation"]
        for number, length in zip(part["turn_numbers"], part["turn_lengths"], strict=True):
            places += [((number, action), trajectory) for action in range(length)]
    return places


def load_policy(folder):
    nested = hasattr(transformers.AutoConfig.from_pretrained(folder), "vision_config")
    loader = transformers.AutoModelForImageTextToText if nested else transformers.AutoModelForCausalLM
    return loader.from_pretrained(folder, dtype=torch.float32)


class ValueModel(torch.nn.Module):
    """transformers has no token classifier for Qwen3.5's mixture of experts."""

    def __init__(self, policy, width):
        super().__init__()
        self.model, self.score = policy.model, torch.nn.Linear(policy.lm_head.in_features, width)

    def forward(self, tokens):
        return SimpleNamespace(logits=self.score(self.model(tokens).last_hidden_state))


def load_critic(folder, head_std, seed=0, width=1):
    model = ValueModel(load_policy(folder), width)
    head = torch.randn(model.score.weight.shape, generator=torch.Generator().manual_seed(seed))
    model.score.weight.data, model.score.bias.data = head * head_std, torch.zeros(width)
    return model


def load_exported_critic(folder):
    model, report = transformers.AutoModelForTokenClassification.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def by_expert(tensors):
    """Under the names that Qwen3-MoE's files have."""
    split = {}
    for name, tensor in tensors.items():
        name = name.replace(".default.weight", ".weight")  # peft's name for a model's only adapter
        layer, is_stack, kind = name.partition(".experts.")
        if is_stack and "lora_" in kind:
            split |= _adapters_by_expert(f"{layer}.experts", kind, tensor)
            continue
        if not is_stack or tensor.ndim < 3:
            split[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for number, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                split[f"{layer}.experts.{number}.{part}.weight"] = weight
    return split


def _adapters_by_expert(experts, kind, stack):
    """peft has one A and one B for all of a layer's experts. Its inner wrapper is for the gate and up projections."""
    parts, count = ["gate_proj", "up_proj"] if "base_layer" in kind else ["down_proj"], EXPERTS["num_experts"]
    if "lora_A" in kind:
        return {f"{experts}.{n}.{parts[0]}.lora_A.weight": a for n, a in enumerate(stack.chunk(count))}
    by_part = zip(parts, stack.chunk(len(parts)), strict=True)
    return {f"{experts}.{n}.{part}.lora_B.weight": b[:, n::count] for part, b in by_part for n in range(count)}


def restrict_training(model, options):
    """Freeze what the actor's or the critic's `options` say, and let peft add any adapters."""
    layers = model.model.config.get_text_config().num_hidden_layers
    own_layers = getattr(options, "own_layers", None)

    def is_frozen(name):
        layer = re.search(r"layers\.(\d+)\.", name)
        is_lower = own_layers is not None and (int(layer[1]) < layers - own_layers if layer else "embed" in name)
        return ".visual." in name or is_lower or (getattr(options, "freeze", None) and "_attn." in name)

    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not is_frozen(name))
    if not options.lora_rank:
        return model
    import peft

    def is_wanted(name):
        wanted = options.lora_target_modules
        return "_proj" in name and not is_frozen(name) and (wanted == ["all-linear"] or name.split(".")[-1] in wanted)

    modules = [name for name, part in model.named_modules() if isinstance(part, torch.nn.Linear) and is_wanted(name)]
    stacks = [name for name, tensor in model.named_parameters() if ".experts." in name and is_wanted(name)]
    settings = {"r": options.lora_rank, "lora_alpha": options.lora_alpha, "target_parameters": stacks or None}
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=modules, **settings), model)
    if isinstance(model, ValueModel):
        model.score.requires_grad_()
    return model


@contextmanager
def routed_as(model, experts):
    """The first tokens go to the given experts, with the weights that the model's own routers give those."""

    def follow(layer, router, _inputs, outputs):
        logits, _, own = outputs
        given = torch.tensor(experts[:, layer]).long()
        model.mismatches += (given.sort().values != own[: len(given)].sort().values).any(1).tolist()
        chosen = torch.cat([given, own[len(given) :]])
        is_sigmoid = hasattr(router, "e_score_correction_bias")
        weights = (logits.sigmoid() if is_sigmoid else logits.softmax(-1)).gather(1, chosen)
        if getattr(router, "norm_topk_prob", True):
            weights = weights / weights.sum(1, keepdim=True)
        return logits, weights * getattr(router, "routed_scaling_factor", 1), chosen

    model.mismatches = getattr(model, "mismatches", [])  # for each token and layer so far
    with ExitStack() as stack:
        for name, module in model.named_modules() if experts is not None else ():
            if found := re.search(r"layers\.(\d+)\.mlp\.gate$", name):
                stack.enter_context(module.register_forward_hook(partial(follow, int(found[1]))))
        yield


def outputs_before_actions(model, response):
    """The model's outputs at the positions where actions were chosen, and those actions."""
    outputs, actions = [], []
    for segment, (tokens, mask) in enumerate(response.segments):
        chosen = [position for position, is_action in enumerate(mask) if is_action]
        with routed_as(model, response.experts.get(segment)):
            outputs.append(model(torch.tensor([tokens])).logits[0, [position - 1 for position in chosen]])
        actions += [tokens[position] for position in chosen]
    return torch.cat(outputs), torch.tensor(actions)


def logprobs_and_entropy(model, response, vocab_size, temperature=1.0):
    logits, actions = outputs_before_actions(model, response)
    distribution = torch.distributions.Categorical(logits=logits[:, :vocab_size] / temperature)
    return distribution.log_prob(actions), distribution.entropy()


@torch.no_grad()
def assert_sampled_from(folder, groups, completions, temperature=1.0):
    model = load_policy(folder)
    for group, samples in zip(groups, completions, strict=True):
        for sample in samples:
            mask = [0] * len(group.prompt) + [1] * len(sample.tokens)
            response = Response([(group.prompt + sample.tokens, mask)], 0, 0.0, False)
            expected, _ = logprobs_and_entropy(model, response, TOKENS, temperature)
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-4, rtol=0)


def values_of(model, response):
    return outputs_before_actions(model, response)[0][:, 0]


def trained_parameters(model):
    return {key: tensor for key, tensor in model.named_parameters() if ".visual." not in key and tensor.requires_grad}


def weights_of(model):
    """Return views of the model's trained weights, under the names that a recorded update has."""
    return by_expert({key: parameter.detach() for key, parameter in trained_parameters(model).items()})


def check_and_adopt_returns(rows, returns, tolerance):
    """A two-hot target divides a return's rounding error by a bin's width, so both critics need identical returns."""
    expected = torch.tensor([number for row in rows for number in row.returns])
    torch.testing.assert_close(returns, expected, atol=tolerance, rtol=0)
    for row, own in zip(rows, returns.split([row.response.actions for row in rows]), strict=True):
        row.returns = own.tolist()


class Trainer:
    """Retraces the recorded `updates`, which are a list for each model.

    It computes each mini-batch's loss and gradient itself, and then takes the recorded weights instead of a step.
    """

    def __init__(self, folder, config, vocab_size, updates):
        self.config, self.vocab_size, self.updates = config, vocab_size, updates
        self.reference, self.models = load_policy(folder), {"actor": load_policy(folder)}
        if (critic := config.critic).loss:
            width = len(formulas.centers(config) or [0])
            self.models["critic"] = load_critic(critic.path or folder, critic.head_init_std, config.run.seed, width)
        for name, model in self.models.items():
            weights = weights_of(restrict_training(model, getattr(config, name)))
            for key, first_value in updates[name][0].adapters.items() if updates.get(name) else ():
                weights[key].copy_(first_value)
        self.initial_weights = {name: deepcopy(weights_of(model)) for name, model in self.models.items()}
        self.gradients = {name: [] for name in self.models}  # of each mini-batch, before clipping

    def assert_same_updates(self, tolerance=1e-4):
        """After the last step: the recorded gradients must be ours, and the recorded weights AdamW's."""
        recorded = {name: [update.gradient for update in self.updates[name]] for name in self.models}
        torch.testing.assert_close(recorded, self.gradients, atol=tolerance, rtol=0)
        for name, weights in self.initial_weights.items():
            assert_adamw_steps(name, weights, self.updates[name], getattr(self.config, name))

    def policy(self, response, model=None):
        """Only the actor replays routing."""
        if model or not self.config.replays_routing:
            response = replace(response, experts={})
        model = model or self.models["actor"]
        return logprobs_and_entropy(model, response, self.vocab_size, self.config.rollout.temperature)

    def head(self, response):
        return outputs_before_actions(self.models["critic"], replace(response, experts={}))[0]

    def values(self, response):
        return [formulas.decode(self.config, row) for row in self.head(response)] if "critic" in self.models else []

    @torch.no_grad()
    def outputs(self, responses):
        logprobs, entropy = zip(*map(self.policy, responses), strict=True)
        values = [value for response in responses for value in self.values(response)]
        return {"logprobs": torch.cat(logprobs), "entropy": torch.cat(entropy), "values": torch.tensor(values)}

    @torch.no_grad()
    def rows(self, responses):
        """With their targets, under the present weights."""
        rows = [
            formulas.Row(r, self.policy(r)[0].tolist(), self.policy(r, self.reference)[0].tolist(), self.values(r))
            for r in responses
        ]
        for row in rows if self.config.critic.spread == "predicted" else ():
            row.spread = formulas.spread(self.config, self.head(row.response)[0])
        formulas.fill_targets(self.config, rows)
        return rows

    def step(self, responses, train_actor=True, returns=None, tolerance=1e-4):
        """The trainer's `returns`, if they are given, must be within `tolerance` of ours, and then replace them."""
        rows = self.rows(responses)
        if returns is not None:
            check_and_adopt_returns(rows, returns, tolerance)
        metrics = self.update_critic(rows) if "critic" in self.models else {}
        return metrics | (self.update_actor(rows) if train_actor else {})

    def update_critic(self, rows):
        return self._update("critic", rows, self.head, formulas.critic_terms)

    def update_actor(self, rows):
        return self._update("actor", rows, self.policy, formulas.actor_terms)

    def _update(self, name, rows, outputs_of, terms_of):
        model, options = self.models[name], getattr(self.config, name)
        rows, count, reports = formulas.kept(rows, options.filter_truncated), options.mini_batches, []
        for mini_batch in filter(None, [rows[start::count] for start in range(count)] * options.epochs):
            means = terms_of(self.config, mini_batch, [outputs_of(row.response) for row in mini_batch])
            model.zero_grad()
            means["loss"] += 0 * sum(map(torch.sum, model.parameters()))  # with every action clipped, a plain number
            means["loss"].backward()
            gradient = by_expert({key: parameter.grad for key, parameter in trained_parameters(model).items()})
            reports.append(means | {"grad_norm": torch.nn.utils.get_total_norm(gradient.values())})
            update = self.updates[name][len(self.gradients[name])]
            self.gradients[name].append(gradient)
            for key, weight in weights_of(model).items():
                weight.copy_(update.weights[key])
        keys = reports[0] if reports else ()
        return {f"{name}/{key}": statistics.fmean(report[key].item() for report in reports) for key in keys}
