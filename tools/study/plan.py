"""What is run, and what would count as showing each claim."""

import math
from dataclasses import dataclass
from pathlib import Path

SEEDS, STEPS = (0, 1, 2), 80
_REWARDS = Path(__file__).with_name("rewards.py")
BASE = {
    "run": {"steps": STEPS},
    "task": {"reward": f"{_REWARDS}:partial", "truncated_reward": 0.0, "workers": 1},
    "parallel": {"data": 1},
    "rollout": {"engine": "transformers", "prompts_per_step": 16, "samples_per_prompt": 8, "max_response_tokens": 16},
    "actor": {"lr": 1.5e-3, "lr_warmup_steps": 0},
    # So small a critic has norms near 0.4, which the usual clip of 1 would never touch.
    "critic": {"lr": 1e-3, "lr_warmup_steps": 0, "only_steps": 10, "max_grad_norm": 0.1},
    "eval": {"every": 0, "samples_per_prompt": 64},
}


def _mini_batches(count: int, weights: bool) -> list[str]:
    """As in the paper, the rate falls with the root of the count."""
    rate = 2e-3 / math.sqrt(count)
    return [f"critic.mini_batches={count}", f"critic.lr={rate}", f"critic.noise_normalize={weights}"]


_EXACT = f"task.reward={_REWARDS}:exact"
_CRITIC_FREE = [_EXACT, "actor.lr=5e-4", "actor.mini_batches=4", "actor.kl_coef=0"]
MINI_BATCHES = {
    f"{count}_{'weighted' if weights else 'plain'}": _mini_batches(count, weights)
    for weights in (False, True)
    for count in (1, 4, 16)
}
CRITICS = {
    loss: ["algorithm/hl_gauss", _EXACT, f"critic.loss={loss}", "critic.only_steps=30", "critic.lr=2e-3"]
    for loss in ("mse", "hl_gauss", "one_hot", "two_hot", "bernoulli")
}
CLIPS = {
    "grpo": ["algorithm/grpo", *_CRITIC_FREE],
    "dual_clip": ["algorithm/grpo", *_CRITIC_FREE, "actor.dual_clip=3"],
    "sapo": ["algorithm/sapo", *_CRITIC_FREE],
    "abc_grpo": ["algorithm/abc_grpo", *_CRITIC_FREE],
}
EASYPPO, ACTOR_FILTER = "4_weighted", "1_plain"
ARMS = MINI_BATCHES | CRITICS | CLIPS
ARMS[EASYPPO] = [*ARMS[EASYPPO], "critic.probe_every=10", "run.keep_last=8"]
ARMS["joint_filter"] = [*ARMS[ACTOR_FILTER], "critic.filter_truncated=true"]

# Each is a fork of EasyPPO's run, at the step given, with one thing gone wrong.
COLLAPSES = {
    "actor_rate": (50, ["actor.lr=0.05"]),
    "critic_rate": (50, ["critic.lr=0.3", "advantage.lambda=0.5"]),  # at a lambda of 1 it is only a baseline
    "paid_truncation": (50, ["algorithm/grpo", "task.truncated_reward=1.0"]),
    "many_epochs": (10, ["actor.epochs=8", "actor.loss=unclipped", "actor.dual_clip=null", "actor.kl_coef=0"]),
}
COLLAPSE_STEPS = 30


@dataclass(frozen=True)
class Claim:
    """It shows if `measure` is greater for `higher` than for `lower` with every seed."""

    text: str
    measure: str
    higher: str
    lower: str


CLAIMS = [
    Claim("(a) The weights flatten the norm against the spread", "correlation", "unweighted", "weighted"),
    Claim("(b) Joint filtering ends with more truncation", "truncation", "joint_filter", ACTOR_FILTER),
    Claim("(b) and with less reward", "reward", ACTOR_FILTER, "joint_filter"),
    Claim("(c) 16 mini-batches explain more than 1 early on", "early explained variance", "16_plain", "1_plain"),
    Claim("(c) 4 explain more than 1 in the end", "explained variance", "4_weighted", "1_weighted"),
    Claim("(c) 4 explain more than 16 in the end", "explained variance", "4_weighted", "16_weighted"),
    Claim("(c) With 4, the weights raise explained variance", "explained variance", "4_weighted", "4_plain"),
    Claim("(c) and reward", "reward", "4_weighted", "4_plain"),
    *(
        Claim(f"(d) HL-Gauss is better calibrated than {name}{when}", measure, name, "hl_gauss")
        for when, measure in (
            (", on the same batches", "early calibration error"),
            (", in the end", "calibration error"),
        )
        for name in CRITICS
        if name != "hl_gauss"
    ),
    *(
        Claim(f"(e) ABC-GRPO has a higher {measure} than {name}", measure, "abc_grpo", name)
        for measure in ("entropy", "pass@16")
        for name in CLIPS
        if name != "abc_grpo"
    ),
]
