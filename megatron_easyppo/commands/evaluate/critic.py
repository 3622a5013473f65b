"""A trained critic's values of whole responses, for best-of-n sampling. Every rank runs this code."""

from megatron_easyppo.cluster.launch import Launch
from megatron_easyppo.cluster.world import World
from megatron_easyppo.episodes.batches import to_batch
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.trainer.groups import create_groups
from megatron_easyppo.trainer.heads import ValueHead
from megatron_easyppo.trainer.network import Network
from megatron_easyppo.trainer.trunk import Trunk
from megatron_easyppo.weights.folder import ModelFolder

_EPISODES_AT_ONCE = 1024  # every rank holds the tokens of all of them


class Judge:
    def __init__(self, launch: Launch, world: World) -> None:
        assert launch.critic
        config, folder = launch.config, ModelFolder(launch.critic, critic=True)
        trunk = Trunk(folder, config.model, create_groups(config, config.parallel, world.device))
        self._network = Network(trunk, ValueHead(0, 0, folder.value_bins), None)
        self._world = world
        trunk.load()

    def final_values(self, episodes: list[Episode]) -> list[float | None]:
        """Return, for each of rank 0's episodes, the value before its last action, or None if it has no reward."""
        scored = [episode for episode in episodes if not episode.is_left_out]
        values: list[float] = []
        for start in range(0, self._world.broadcast(len(scored)), _EPISODES_AT_ONCE):
            batch = self._world.broadcast(to_batch(scored[start : start + _EPISODES_AT_ONCE]) if scored else None)
            values += self._network.forward(batch, batch.episode_mask())[batch.final_actions, 0].tolist()
        remaining = iter(values)
        return [None if episode.is_left_out else next(remaining) for episode in episodes]
