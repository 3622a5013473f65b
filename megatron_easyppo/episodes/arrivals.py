"""A queue of a batch's finished episodes, on which the trainer can run passes while the rest are being sampled."""

from threading import Condition

from megatron_easyppo.episodes.rows import EpisodeRow


class Arrivals:
    def __init__(self, least_tokens: int) -> None:
        self._least_tokens = least_tokens
        self._tokens = 0
        self._closed = False
        self._episodes: list[EpisodeRow] = []
        self._changed = Condition()

    def add(self, episode: EpisodeRow) -> None:
        if episode.is_left_out:
            return
        with self._changed:
            self._episodes.append(episode)
            self._tokens += sum(episode.segment_lengths)
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()

    def take(self) -> list[EpisodeRow]:
        """Wait for at least `least_tokens` of episodes, and return them. Returns none once sampling has ended."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._tokens >= self._least_tokens)
            if self._closed:
                return []
            episodes, self._episodes, self._tokens = self._episodes, [], 0
        return sorted(episodes, key=lambda episode: episode.number)
