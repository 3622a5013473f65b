"""Made-up metrics, as noisy as those of 32 prompts a step."""

import random


def climbing(steps=120, seed=0, **changes):
    """A healthy run. Each of `changes` maps a metric's value and its step to another value."""
    rng, rows = random.Random(seed), []
    for step in range(1, steps + 1):
        progress = 1 - 0.98**step
        values = {
            "reward": ("reward/mean", 0.2 + 0.4 * progress + rng.gauss(0, 0.05)),
            "finished": ("reward/finished_mean", 0.25 + 0.45 * progress + rng.gauss(0, 0.05)),
            "truncation": ("response/truncated_fraction", 0.1 + 0.1 * progress + rng.gauss(0, 0.03)),
            "critic_gradient": ("critic/grad_norm", (5 + 200 * 0.6**step) * rng.lognormvariate(0, 0.4)),
            "entropy": ("actor/entropy", (1 - 0.7 * progress) * rng.lognormvariate(0, 0.1)),
            "sampler_gap": ("rollout/logprob_gap", 2e-6 * rng.lognormvariate(0, 0.3)),
        }
        row = {metric: changes.get(name, lambda v, _: v)(value, step) for name, (metric, value) in values.items()}
        rows.append({"step": step} | row)
    return rows


def after(first, change):
    return lambda value, step: change(value, step - first) if step >= first else value


def noisy(steps, mean, standard_deviation=0.05, seed=0):
    """Only a reward, whose `mean` is a function of the step."""
    rng = random.Random(seed)
    return [{"step": step, "reward/mean": rng.gauss(mean(step), standard_deviation)} for step in range(1, steps + 1)]
