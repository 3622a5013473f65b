"""Credit across an episode's contexts, against a plain loop on random trees of calls."""

import random
from dataclasses import dataclass, field

import pytest
import torch
from support import formulas
from support.ranks import config_from
from support.reference import Response

from megatron_easyppo.episodes.batches import to_batch
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.transcript import OpenSegment, Transcript
from megatron_easyppo.losses.advantages import compute_targets
from megatron_easyppo.sampling.requests import Completion


@dataclass
class Tree:
    """Plays an episode into a transcript, and keeps its own log of it. An action's token is its time."""

    rng: random.Random
    transcript: Transcript = field(default_factory=Transcript)
    owners: list = field(default_factory=list)  # by time, the trajectory that acted
    paid: list = field(default_factory=list)  # by time

    def agent(self, depth):
        """Yields after each turn, so that sub-agents can overlap with each other and with their parent."""
        segment, name, children = OpenSegment([0]), object(), []
        for _ in range(self.rng.randint(1, 4)):
            self.take_turn(segment, name)
            yield
            match self.rng.choice(["go on", "compact", "rewrite", "delegate", "delegate in the background"]):
                case "compact":
                    segment = OpenSegment([0], origin=segment, is_continuation=True)
                case "rewrite":
                    segment, name = OpenSegment([0], origin=segment), object()
                case "delegate" if depth:
                    yield from self.overlapping([self.agent(depth - 1) for _ in range(self.rng.randint(1, 3))])
                case "delegate in the background" if depth:
                    children.append(self.agent(depth - 1))
            for child in children:
                next(child, None)
        yield from self.overlapping(children)

    def overlapping(self, agents):
        while agents:
            agent = self.rng.choice(agents)
            if next(agent, "ended") == "ended":
                agents.remove(agent)
            yield

    def take_turn(self, segment, name):
        count = self.rng.randint(1, 3)
        times = list(range(len(self.paid), len(self.paid) + count))
        self.transcript.add_actions(segment, Completion(times, [-1.0] * count, [0] * count), "")
        self.owners += [name] * count
        self.paid += [0.0] * count
        if self.rng.random() < 0.4:
            self.paid[-1] = self.rng.randint(-8, 8) / 64
            self.transcript.add_reward(self.paid[-1])


def random_episodes(seed):
    """Random episodes in two forms: the trainer's, and the plain loop's."""
    rng, episodes, responses = random.Random(seed), [], []
    for index in range(12):
        tree, score, truncated = Tree(rng), rng.randint(0, 4) / 4, rng.random() < 0.2
        list(tree.agent(depth=index % 4))
        tree.paid[-1] += score
        segments = tree.transcript.segments()
        episodes.append(Episode("", index // 4, segments, truncated, "").with_final_reward(score))
        times = [int(time) for segment in segments for time in segment.tokens[segment.action_mask]]
        assert sorted(times) == list(range(len(tree.paid))) and times[0] == 0  # every action is there once
        responses.append(
            Response(
                [(segment.tokens, segment.action_mask.tolist()) for segment in segments],
                *(index // 4, sum(tree.paid), truncated, [-1.0] * len(times)),
                turn_rewards={action: tree.paid[time] for action, time in enumerate(times)},
                places=[(time, id(tree.owners[time])) for time in times],
            )
        )
    return to_batch(episodes), responses


DISCOUNTED = {"advantage.gamma": 0.9, "advantage.lambda": 0.7}
PENALISED = {"actor.kl_in_reward": True, "actor.kl_coef": 0.1, "advantage.overlong_buffer_fraction": 0.99}


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "settings",
    [
        {},
        DISCOUNTED,
        DISCOUNTED | PENALISED | {"critic.filter_truncated": True},
        DISCOUNTED | {"overlay": "vapo", "advantage.vapo_alpha": 0.5},
        DISCOUNTED | {"overlay": "impala"},
        {"overlay": "grpo"},
    ],
    ids=["default", "discounted", "penalised", "vapo", "vtrace", "grpo"],
)
def test_advantages_targets_and_weights_are_a_plain_loops(settings, seed):
    config = config_from({"rollout.samples_per_prompt": 4, "rollout.max_response_tokens": 400} | settings)
    batch, responses = random_episodes(seed)
    assert len(batch.timelines) > 6
    generator = torch.Generator().manual_seed(seed)
    values, old, reference = (torch.randn(len(batch.rewards), generator=generator) / 4 for _ in range(3))
    old, reference = old - 1, reference - 1
    by_episode = zip(responses, *(batch.by_episode(own).values() for own in (old, reference, values)), strict=True)
    rows = [formulas.Row(response, *(own.tolist() for own in numbers)) for response, *numbers in by_episode]
    formulas.fill_targets(config, rows)

    penalties = config.actor.kl_coef * (old - reference) if config.actor.kl_in_reward else None
    ratios = (old + 1).exp() if config.advantage.estimator == "vtrace" else None
    targets = compute_targets(batch, values if config.critic.loss else None, config, penalties, ratios)
    assert targets.advantages.tolist() == pytest.approx([each for row in rows for each in row.advantages], abs=1e-5)
    if config.critic.loss:
        assert targets.returns.tolist() == pytest.approx([each for row in rows for each in row.returns], abs=1e-5)
        weights = [row.weight for row in rows for _ in row.values]
        assert targets.critic_weights.tolist() == pytest.approx(weights, abs=1e-5)


def test_by_default_every_target_is_the_reward_to_go():
    batch, responses = random_episodes(0)
    targets = compute_targets(batch, torch.randn(len(batch.rewards)), config_from({"rollout.samples_per_prompt": 4}))
    to_go = [
        sum(reward for (later, _), reward in zip(each.places, each.action_rewards, strict=True) if later >= time)
        for each in responses
        for time, _ in each.places
    ]
    assert targets.returns.tolist() == pytest.approx(to_go, abs=1e-5)


def test_a_sub_agent_is_one_step_to_its_parent_and_ends_with_what_was_really_paid():
    transcript, parent, child = Transcript(), OpenSegment([0]), OpenSegment([0])
    for segment, reward in [(parent, 0), (child, 0), (child, 0.25), (parent, 1)]:
        transcript.add_actions(segment, Completion([1], [0.0], [0]), "")
        transcript.add_reward(reward)
    batch = to_batch([Episode("", 0, transcript.segments(), False, "")])
    config = config_from({"advantage.gamma": 0.5, "advantage.lambda": 0, "critic.noise_normalize": False})
    returns = compute_targets(batch, torch.tensor([10.0, 20, 30, 40]), config).returns
    # The parent's two actions, and then the child's. No target holds a value of the other context.
    assert returns.tolist() == [0.25 + 0.5 * 20, 1, 0.5 * 40, 0.25 + 0.5 * 1]
