"""What one stage of a step hands to the next, so that no network sees an episode twice under the same weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from megatron_easyppo.batch import Batch
from megatron_easyppo.losses.advantages import Targets
from megatron_easyppo.trainer.network import Network

# A network's outputs, [the segment's actions, head width], by segment digest. They fit any batch with that segment.
SegmentOutputs = Mapping[bytes, Tensor]


@dataclass(frozen=True)
class Precomputed:
    """Each network's outputs for some episodes, or for none.

    They are valid until that network's next optimizer step.
    """

    actor: SegmentOutputs = field(default_factory=dict)
    reference: SegmentOutputs = field(default_factory=dict)
    critic: SegmentOutputs = field(default_factory=dict)

    def __or__(self, other: "Precomputed") -> "Precomputed":
        return Precomputed(
            actor={**self.actor, **other.actor},
            reference={**self.reference, **other.reference},
            critic={**self.critic, **other.critic},
        )


@dataclass(frozen=True)
class PreparedStep:
    """What the updates need besides the batch. It is valid for one update of each model."""

    targets: Targets
    known: Precomputed = field(default_factory=Precomputed)


def by_digest(batch: Batch, episodes: Tensor, outputs: Tensor) -> SegmentOutputs:
    """Views of the selected episodes' part of `outputs`, which is [actions, head width]."""
    return {
        batch.segment_digests[segment]: outputs[batch.segment_spans[segment]] for segment in batch.segments(episodes)
    }


def forward_unless_known(network: Network, batch: Batch, episodes: Tensor, known: SegmentOutputs) -> Tensor:
    """Like `network.forward`, but an episode whose segments are all in `known` costs no pass."""
    outputs = network.forward(batch, batch.lacking(episodes, known))
    for segment in batch.segments(episodes) if known else ():
        if (digest := batch.segment_digests[segment]) in known:
            outputs[batch.segment_spans[segment]] = known[digest]
    return outputs
