"""An episode worker: a process that plays groups of episodes on one lasting event loop, and has them scored.

It runs none of the user's code, which could hang or crash and take hours of sampling with it, and imports no torch.
"""

import asyncio
import os
import socket
from functools import cache, cached_property, partial

from megatron_easyppo import event_loop
from megatron_easyppo.cluster.channel import Channel, parent_connection
from megatron_easyppo.episodes import tree
from megatron_easyppo.episodes.agents.endpoint import Endpoint
from megatron_easyppo.episodes.agents.play import AgentEpisode
from megatron_easyppo.episodes.assignment import Assignment, WorkerSettings
from megatron_easyppo.episodes.dialogue import Dialogue
from megatron_easyppo.episodes.episode import Episode
from megatron_easyppo.episodes.scoring import PlayedEpisode
from megatron_easyppo.episodes.session import Session
from megatron_easyppo.episodes.turn_loop import take_turns
from megatron_easyppo.sampling.requests import Generate
from megatron_easyppo.sampling.vllm.client import VllmClient
from megatron_easyppo.sampling.vllm.route import Route
from megatron_easyppo.tasks.failures import Failure, with_retries
from megatron_easyppo.tasks.scores import Score


class _Worker:
    """Runs groups of episodes for its node, which calls its public coroutines."""

    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._client_of = cache(self._new_client)
        self._topics_warned_of: set[str] = set()
        self._routes: dict[int, Route] = {}  # by the number of each episode that is being played
        self._node: Channel

    async def serve(self, connection: socket.socket) -> None:
        self._node = await Channel.open(connection, self)
        await self._node.receiving

    async def ping(self) -> None:
        """Does nothing. An answer shows that the worker has not frozen."""

    async def move(self, number: int, server: int) -> bool:
        return number in self._routes and await self._routes[number].move_to(self._client_of(server))

    async def play_group(self, group: Assignment) -> None:
        """Run a group. Each episode is scored and delivered as it ends, unless its reward depends on the others."""
        sets = [list(group.seeds)] if group.is_scored_together else [[number] for number in group.seeds]
        self._routes |= {number: Route(self._client_of(server), number) for number, server in group.servers.items()}
        try:
            await event_loop.gather(*(self._play_and_deliver(group, numbers) for numbers in sets))
        finally:
            for number in group.servers:
                del self._routes[number]

    async def _play_and_deliver(self, group: Assignment, numbers: list[int]) -> None:
        played = await event_loop.gather(*(self._play(group, number) for number in numbers))
        # The ranks run a reward model of the job's own, once the whole batch has been played.
        episodes = played if self._settings.task.local_reward_model else await self._score(group, played)
        await self._node.call("deliver", dict(zip(numbers, episodes, strict=True)))

    async def _play(self, group: Assignment, number: int) -> PlayedEpisode:
        generate: Generate = partial(self._node.call, "generate", number)
        if group.servers:
            generate = self._routes[number].generate
        policy, config = self._settings.policy, self._settings.task
        new_session = partial(Session, generate, group.params, group.seeds[number], policy, config)
        if group.is_agent:
            # An episode cannot be resumed, so a retry begins it anew.
            attempt = lambda: self._play_agent(group, new_session())  # noqa: E731
            return await with_retries(attempt, config.retries, result_of=lambda played: played.outcome)
        session = new_session()
        failure = await self._take_turns(group, session, session.seed)
        if not group.servers:
            await self._node.call("close_stream", number)
        return self._played(group, session, failure)

    async def _take_turns(self, group: Assignment, session: Session, seed: int) -> Failure | None:
        observe = partial(self._node.call, "observe", group.prompt.problem)
        return await take_turns(Dialogue(session, group.prompt, seed), group.rules, observe)

    async def _play_agent(self, group: Assignment, session: Session) -> PlayedEpisode:
        episode = AgentEpisode(session, partial(self._take_turns, group, session), group.has_a_scorer, self._warn)
        outcome = await episode.play(self._endpoint, partial(self._node.call, "run_agent", group.prompt.problem))
        return self._played(group, session, outcome)

    def _played(self, group: Assignment, session: Session, outcome: Score | Failure | None) -> PlayedEpisode:
        transcript, segments = session.transcript, session.transcript.segments()
        episode = Episode(
            prompt_id=group.prompt.id,
            group=group.index,
            segments=segments,
            truncated=transcript.truncated,
            text=tree.as_text(segments, session.policy.chat.tokenizer.decode) if group.is_agent else transcript.text,
            turns=len(transcript.turns),
            calls=tuple(group.rules.call_in(turn) for turn in transcript.turns if turn.observation),
            observation_tokens=transcript.observation_tokens,
        )
        return PlayedEpisode(episode, transcript.turns, outcome)

    async def _score(self, group: Assignment, played: list[PlayedEpisode]) -> list[Episode]:
        """Score the episodes. A group reward also sees those that already have a reward, but none that has failed."""
        config, scores = self._settings.task, {}
        if any(each.needs_a_score(config) for each in played):
            shown = {index: each.turns for index, each in enumerate(played) if not each.has_failed}
            results = await self._node.call("score", group.prompt.problem, list(shown.values()))
            scores = dict(zip(shown, results, strict=True))
        return [each.scored(scores.get(index), config) for index, each in enumerate(played)]

    async def _warn(self, topic: str, warning: str) -> None:
        if topic not in self._topics_warned_of:
            self._topics_warned_of.add(topic)
            await self._node.call("warn_once", topic, warning)

    @cached_property
    def _endpoint(self) -> Endpoint:
        """The HTTP endpoint for agents. It starts on first use, so a job without agents opens no port."""
        return Endpoint(self._settings.policy.window)

    def _new_client(self, server: int) -> VllmClient:
        settings, servers = self._settings, self._settings.servers
        return VllmClient(servers[server], settings.policy.stop_rule, len(servers), settings.has_weight_versions)


def main() -> None:
    connection, settings = parent_connection()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # it tokenises one text at a time, which a thread pool only delays
    event_loop.spare_from_garbage_collection()
    asyncio.run(_Worker(settings).serve(connection))


if __name__ == "__main__":
    main()
