"""Every method as its source writes it, one token at a time. It shares no code with the package.

Whatever needs a gradient arrives as tensors without dimensions, and the rest as floats.
"""

import math
import statistics
from dataclasses import dataclass

import torch


@dataclass
class Row:
    """A response, with what is fixed before the updates. Each list has an entry for each action."""

    response: object
    old: list
    reference: list
    values: list
    raw_advantages: list = None
    advantages: list = None
    returns: list = None
    weight: float = 1.0
    spread: float = None  # that the critic predicts


def clip(value, lowest, highest):
    return min(max(value, lowest), highest)


def gae(rewards, values, gamma, lambda_, final_value=0.0):
    advantages, next_value, next_advantage = [], final_value, 0.0
    for reward, value in zip(reversed(rewards), reversed(values), strict=True):
        next_advantage = reward + gamma * next_value - value + gamma * lambda_ * next_advantage
        next_value = value
        advantages.insert(0, next_advantage)
    return advantages


def score(config, response):
    limit, options = config.rollout.max_response_tokens, config.advantage
    buffer = options.overlong_buffer_fraction * limit
    if not buffer or response.actions <= limit - buffer:
        return response.reward
    return response.reward - options.overlong_penalty * (response.actions - (limit - buffer)) / buffer


def token_rewards(config, row):
    beta = config.actor.kl_coef if config.actor.kl_in_reward else 0
    rewards = [-beta * (old - reference) for old, reference in zip(row.old, row.reference, strict=True)]
    rewards = [penalty + own for penalty, own in zip(rewards, row.response.action_rewards, strict=True)]
    rewards[row.response.final_action] += score(config, row.response) - row.response.reward
    return rewards


def trajectories(config, row):
    """Each one's actions, what the episode is paid from each of them until the next, and what it is paid afterwards."""
    timeline, paid = row.response.timeline, token_rewards(config, row)
    for name in dict.fromkeys(name for _, name in timeline):
        actions = [action for action, place in enumerate(timeline) if place[1] == name]
        steps, elsewhere = [], 0.0
        for action in sorted(range(len(paid)), key=timeline.__getitem__):
            if timeline[action][1] != name:
                elsewhere += paid[action]
                continue
            if steps:
                steps[-1] += elsewhere
            steps, elsewhere = [*steps, paid[action]], 0.0
        yield actions, steps, elsewhere


def row_gae(config, row, lambda_for_length):
    advantages = []
    for actions, rewards, afterwards in trajectories(config, row):
        values = [row.values[action] for action in actions]
        advantages += gae(rewards, values, config.advantage.gamma, lambda_for_length(len(actions)), afterwards)
    return advantages


def vtrace(config, row):
    """The advantages and the targets, by the IMPALA paper's recursion."""
    options, advantages, targets = config.advantage, [], []
    for actions, rewards, afterwards in reversed(list(trajectories(config, row))):
        next_value = next_target = afterwards
        for t, reward in zip(reversed(actions), reversed(rewards), strict=True):
            ratio, value = math.exp(row.old[t] - row.response.sampler_logprobs[t]), row.values[t]
            rho, c = min(options.vtrace_caps[0], ratio), options.lambda_ * min(options.vtrace_caps[1], ratio)
            advantages.insert(0, rho * (reward + options.gamma * next_target - value))
            delta = rho * (reward + options.gamma * next_value - value)
            next_target, next_value = value + delta + options.gamma * c * (next_target - next_value), value
            targets.insert(0, next_target)
    return advantages, targets


def raw_advantages(config, row, rows):
    options, rewards = config.advantage, token_rewards(config, row)
    if options.estimator == "vtrace":
        return vtrace(config, row)[0]
    if options.estimator == "gae":
        return row_gae(config, row, lambda _: options.lambda_)
    if options.estimator == "vapo":
        return row_gae(config, row, lambda length: max(0, 1 - 1 / (options.vapo_alpha * length)))
    peers = [r for r in rows if options.estimator == "batch_centered" or r.response.group == row.response.group]
    totals = [sum(token_rewards(config, peer)) for peer in peers]
    if len(peers) == 1:
        return [0.0] * len(rewards)
    scale = statistics.stdev(totals) + 1e-6 if options.estimator == "grpo" else 1
    return [(sum(rewards) - statistics.mean(totals)) / scale] * len(rewards)


def fill_targets(config, rows):
    actor, critic, options = config.actor, config.critic, config.advantage
    for row in rows:
        row.advantages = row.raw_advantages = raw_advantages(config, row, rows)
        if options.estimator == "vtrace":
            row.returns = vtrace(config, row)[1]
        elif critic.loss:
            errors = row_gae(config, row, lambda _: options.lambda_)
            row.returns = [error + value for error, value in zip(errors, row.values, strict=True)]
    if options.whiten:
        counted = kept(rows, actor.filter_truncated and critic.filter_truncated)
        everything = [advantage for row in counted for advantage in row.raw_advantages]
        mean, scale = statistics.fmean(everything), math.sqrt(statistics.variance(everything) + 1e-8)
        for row in rows:
            row.advantages = [(advantage - mean) / scale for advantage in row.raw_advantages]
    if critic.noise_normalize:
        fill_weights(config, rows)


def fill_weights(config, rows):
    """A response that is alone in its group keeps the weight 1, unless the critic predicts its standard deviation."""
    critic, (lowest, highest) = config.critic, config.task.reward_range
    trained, inverse = kept(rows, critic.filter_truncated), {}
    for row in trained:
        group = row.response.group
        size = sum(other.response.group == group for other in rows)
        if critic.spread == "predicted":
            inverse[group] = 1 / max(row.spread, critic.std_floor or (highest - lowest) / 8)
        elif size > 1:
            std = statistics.pstdev(score(config, other.response) for other in trained if other.response.group == group)
            inverse[group] = 1 / max(std, critic.std_floor or (highest - lowest) / (2 * math.sqrt(size)))
    for row in trained:
        if row.response.group in inverse:
            row.weight = inverse[row.response.group] / statistics.fmean(inverse.values())


def kept(rows, filter_truncated):
    return [row for row in rows if not (filter_truncated and row.response.truncated)]


def ppo_objective(ratio, advantage, low, high, dual):
    objective = min(ratio * advantage, clip(ratio, 1 - low, 1 + high) * advantage)
    return max(objective, dual * advantage) if dual and advantage < 0 else objective


def binary_kl(sampler_logprob, logprob):
    q, p = (clip(math.exp(value), 1e-6, 1 - 1e-6) for value in (sampler_logprob, logprob))
    return q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p))


def gain(actor, row, logprobs, t):
    """The objective at action t."""
    advantage, ratio = row.advantages[t], torch.exp(logprobs[t] - row.old[t])
    sequence, sampler = row.response.sequence_of(t), row.response.sampler_logprobs
    if actor.loss == "abc":
        e1, e2, e3, e4 = actor.abc_bounds
        return advantage * (clip(ratio, 1 - e2, 1 + e1) if advantage > 0 else clip(ratio, 1 - e4, 1 + e3))
    if actor.loss == "sapo":
        tau = actor.sapo_temperatures[0 if advantage > 0 else 1]
        return advantage * 4 / tau / (1 + torch.exp(-tau * (ratio - 1)))
    if actor.loss == "gspo":
        whole = math.exp(statistics.fmean(logprobs[u].item() - row.old[u] for u in sequence))
        own = whole * logprobs[t].exp() / math.exp(logprobs[t].item())
        return ppo_objective(own, advantage, actor.clip_low, actor.clip_high, None)
    if actor.loss == "flash_reinforce":
        if statistics.fmean(binary_kl(sampler[u], logprobs[u].item()) for u in sequence) > actor.gate_divergence:
            return 0.0
        return math.exp(logprobs[t].item() - sampler[t]) * advantage * logprobs[t]
    if actor.loss == "unclipped":
        return ratio * advantage
    return ppo_objective(ratio, advantage, actor.clip_low, actor.clip_high, actor.dual_clip)


def actor_terms(config, rows, outputs):
    """Of a mini-batch. `outputs` has each row's log-probs and entropies."""
    actor, actions = config.actor, sum(row.response.actions for row in rows)
    means, examples = {"loss": 0, "entropy": 0}, []
    for row, (logprobs, entropies) in zip(rows, outputs, strict=True):
        denominator = {
            "token_mean": actions,
            "sequence_mean": len(rows) * row.response.actions,
            "constant": len(rows) * config.rollout.max_response_tokens,
        }[actor.averaging]
        for t, entropy in enumerate(entropies):
            loss = -gain(actor, row, logprobs, t)
            if actor.importance_cap:
                loss = loss * min(math.exp(row.old[t] - row.response.sampler_logprobs[t]), actor.importance_cap)
            if actor.kl_coef and not actor.kl_in_reward:
                kl = min(torch.exp(row.reference[t] - logprobs[t]) - (row.reference[t] - logprobs[t]) - 1, 10)
                loss, means["kl"] = loss + actor.kl_coef * kl, means.get("kl", 0) + kl / actions
            means["loss"] += (loss - actor.entropy_coef * entropy) / denominator
            means["entropy"] += entropy / actions
        if row.response.reward > statistics.fmean(config.task.reward_range):
            examples += list(logprobs)
    means["loss"] -= actor.positive_example_coef * sum(examples) / max(1, len(examples))
    return means


def value_error(value, old, target, limit):
    clipped = clip(value, old - limit, old + limit) if limit else value
    return max((value - target) ** 2, (clipped - target) ** 2) / 2


def return_range(config):
    options, (lowest, highest) = config.advantage, config.task.reward_range
    returns = [highest, lowest - options.overlong_penalty if options.overlong_buffer_fraction else lowest]
    returns += [0] if options.gamma < 1 else []
    return [min(returns), max(returns)]


def edges(config):
    (lowest, highest), bins = return_range(config), config.critic.bins
    return [lowest + (highest - lowest) * (1.2 * k / bins - 0.1) for k in range(bins + 1)]


def centers(config):
    """None for a head with one output."""
    if config.critic.loss in ("hl_gauss", "one_hot", "two_hot"):
        limits = edges(config)
        return [(limits[k] + limits[k + 1]) / 2 for k in range(config.critic.bins)]
    return return_range(config) if config.critic.loss == "bernoulli" else None


def decode(config, outputs):
    values = centers(config)
    return (
        sum(p * value for p, value in zip(outputs.softmax(0).tolist(), values, strict=True))
        if values
        else outputs.item()
    )


def spread(config, outputs):
    mean, pairs = decode(config, outputs), zip(outputs.softmax(0).tolist(), centers(config), strict=True)
    return math.sqrt(sum(p * (value - mean) ** 2 for p, value in pairs))


def target_masses(config, target):
    values, limits = centers(config), edges(config)
    if config.critic.loss == "bernoulli":
        success = clip((target - values[0]) / (values[1] - values[0]), 0, 1)
        return [1 - success, success]
    if config.critic.loss == "hl_gauss":
        sigma = config.critic.sigma_bins * (limits[1] - limits[0])
        cdf = statistics.NormalDist(clip(target, limits[0], limits[-1]), sigma).cdf
        return [(cdf(limits[k + 1]) - cdf(limits[k])) / (cdf(limits[-1]) - cdf(limits[0])) for k in range(len(values))]
    masses, target = [0.0] * len(values), clip(target, values[0], values[-1])
    nearest, second, *_ = sorted(range(len(values)), key=lambda k: abs(values[k] - target))
    if config.critic.loss == "two_hot":
        masses[second] = (target - values[nearest]) / (values[second] - values[nearest])
    masses[nearest] = 1 - masses[second]
    return masses


def critic_terms(config, rows, outputs):
    """Of a mini-batch. `outputs` has each row's, as [actions, the head's width]."""
    losses = []
    for row, own in zip(rows, outputs, strict=True):
        for output, old, target in zip(own, row.values, row.returns, strict=True):
            if centers(config):
                loss = -output.new_tensor(target_masses(config, target)) @ (output - output.exp().sum().log())
            else:
                loss = value_error(output[0], old, target, config.critic.value_clip)
            losses.append(row.weight * loss)
    return {"loss": sum(losses) / len(losses)}
