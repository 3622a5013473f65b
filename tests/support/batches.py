"""Hand-made batches with the awkward cases in them."""

import random
from dataclasses import replace

import numpy as np
import torch

from megatron_easyppo.batch import Batch
from support.reference import Response
from support.tiny import TOKENS


def make_response(rng, group, reward, truncated, *segments):
    """Each segment is a list of lengths: a prompt, actions, an observation, actions and so on."""
    masks = [[turn % 2 for turn, length in enumerate(lengths) for _ in range(length)] for lengths in segments]
    return Response([([rng.randrange(TOKENS) for _ in mask], mask) for mask in masks], group, reward, truncated)


def uneven_responses(seed=0):
    """One is far longer than the rest, one has a single action, and some have observations or a second segment.

    Some begin alike: in their prompts, on into their actions, or for all of the shorter one.
    """
    rng = random.Random(seed)
    responses = [
        make_response(rng, 0, 1.0, False, [3, 5]),
        make_response(rng, 0, 0.0, True, [3, 12]),
        make_response(rng, 0, 0.0, False, [1, 1]),
        make_response(rng, 1, 0.7, False, [130, 9]),
        make_response(rng, 1, 0.6, False, [4, 2, 3, 4, 2]),
        make_response(rng, 1, 0.7, True, [6, 7]),
        make_response(rng, 2, 0.0, False, [5, 3], [2, 4]),
        make_response(rng, 2, 0.9, False, [2, 6]),
    ]
    for first, second, count in [(0, 1, 5), (0, 2, 1), (4, 5, 6), (6, 7, 2)]:
        responses[second].segments[0][0][:count] = responses[first].segments[0][0][:count]
    return responses


def with_random_routing(responses, layers, experts=4, chosen=2):
    """Equal beginnings have equal choices, except in the second response. The last response has none at all."""

    def choices(index, tokens):
        rng = random.Random(f"{tokens} {index == 1 and len(tokens) > 2}")
        return [rng.sample(range(experts), chosen) for _ in range(layers)]

    def of_segment(index, tokens, mask):
        last_action = max(position for position, is_action in enumerate(mask) if is_action)
        return np.array([choices(index, tokens[: position + 1]) for position in range(last_action)], np.uint8)

    routed = [
        replace(response, experts={n: of_segment(index, *segment) for n, segment in enumerate(response.segments)})
        for index, response in enumerate(responses[:-1])
    ]
    return [*routed, responses[-1]]


def survivors(responses, indices):
    """The batch that remains when all other episodes have failed. Its groups are numbered from 0 again."""
    groups = sorted({responses[index].group for index in indices})
    return [replace(responses[index], group=groups.index(responses[index].group)) for index in indices]


def to_batch(responses, dtype=torch.float32):
    segments = [(index, *segment) for index, response in enumerate(responses) for segment in response.segments]
    rewards = [reward for r in responses for reward in r.action_rewards]
    experts = [r.experts.get(segment) for r in responses for segment in range(len(r.segments))]
    return Batch(
        tokens=torch.tensor([token for _, tokens, _ in segments for token in tokens]),
        action_mask=torch.tensor([bool(flag) for _, _, mask in segments for flag in mask]),
        segment_lengths=torch.tensor([len(tokens) for _, tokens, _ in segments]),
        segment_episodes=torch.tensor([index for index, _, _ in segments]),
        rewards=torch.tensor(rewards, dtype=dtype),
        sampler_logprobs=torch.tensor(
            [q for r in responses for q in r.sampler_logprobs or [0.0] * r.actions], dtype=dtype
        ),
        groups=torch.tensor([response.group for response in responses]),
        truncated=torch.tensor([response.truncated for response in responses]),
        segment_experts={index: own for index, own in enumerate(experts) if own is not None},
    )


def share_of(batch, team):
    """As a job's ranks hold a batch. The shares are uneven, and with more than two teams the last has none."""
    if not team:
        return batch
    own = [index for index in range(len(batch.groups)) if (index % 3 > 0) == team.index]
    held = Batch.of_episodes({index: batch.episode(index) for index in own}, batch.truncated, 0, team)
    return replace(held, groups=batch.groups, observation_tokens=batch.observation_tokens)


def from_all_teams(batch, per_action):
    """What the ranks' per-action tensors would be if they held the whole batch."""
    own = batch.by_episode(per_action)
    counts = enumerate(batch.episode_action_counts.tolist())
    return batch.total(torch.cat([own.get(index, per_action.new_zeros(count)) for index, count in counts]))
