"""A batch's episodes as they finish, for a trainer that would otherwise wait for the last."""

from threading import Condition

from megatron_easyppo.batch import Batch
from megatron_easyppo.episodes.episode import Episode, to_batch


class Arrivals:
    def __init__(self, least_tokens: int) -> None:
        self._least_tokens, self._tokens, self._closed = least_tokens, 0, False
        self._episodes: list[Episode] = []
        self._changed = Condition()

    def add(self, episode: Episode) -> None:
        with self._changed:
            self._episodes.append(episode)
            self._tokens += sum(len(segment.tokens) for segment in episode.segments)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> Batch | None:
        """Waits until there are enough to be worth a pass. None once the whole batch is there, or has failed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._tokens >= self._least_tokens)
            if self._closed:
                return None
            episodes, self._episodes, self._tokens = self._episodes, [], 0
        return to_batch(sorted(episodes, key=lambda episode: episode.group))
