"""Showing the model an observation, which may fill its context. The episode then goes on in a new segment."""

from dataclasses import replace

from megatron_easyppo.data.conversation import Observation
from megatron_easyppo.episodes.session import Session


async def show_observation(session: Session, observation: Observation) -> bool:
    """Returns whether it could be shown, with room left for a reply."""
    config, transcript = session.config, session.transcript
    tokens = session.encode(observation, transcript.context[-1])
    if len(tokens) >= session.budget:
        transcript.leave_out_observation(tokens)
        return False
    needed = config.max_turn_tokens or 0
    summarises = config.max_context_tokens and config.compaction == "summary"
    if summarises:  # after the next turn, its observation, the request and a summary must still fit
        request = session.encode(replace(observation, text=""), -1, config.summary_request)
        needed += config.max_observation_tokens + len(request) + needed
    needed = min(needed, session.budget - len(tokens))
    is_full = len(transcript.context) + len(tokens) + needed > session.window
    if is_full and summarises:
        return await _go_on_from_a_summary(session, observation)
    if len(transcript.prompt) + len(transcript.exchanges[-1]) + len(tokens) >= session.window:
        return False
    session.show(observation, tokens)
    if not is_full:
        return True
    room = session.window - len(transcript.prompt) - needed
    return _go_on_from(session, _latest_exchanges(transcript.exchanges, room))


def _latest_exchanges(exchanges: list[list[int]], room: float) -> list[int]:
    """Half of the room is left free, or every further turn would begin a segment."""
    kept, *earlier = reversed(exchanges)
    for exchange in earlier:
        if len(exchange) + len(kept) > room / 2:
            break
        kept = exchange + kept
    return kept


async def _go_on_from_a_summary(session: Session, observation: Observation) -> bool:
    """The summary takes the place of the model's turns, and the last observation follows it again."""
    tokens = session.encode(observation, session.transcript.context[-1], session.config.summary_request)
    if len(tokens) >= session.room:
        session.transcript.leave_out_observation(tokens)
        return False
    session.show(observation, tokens)
    summary = await session.write_summary()
    # An observation with no role goes on inside the model's message, which must therefore not have ended.
    drops_the_stop_token = not observation.role and summary[-1] in session.policy.stop_rule.stop_tokens
    kept = summary[:-1] if drops_the_stop_token else summary
    return _go_on_from(session, kept + session.encode(observation, summary[-1]))


def _go_on_from(session: Session, kept: list[int]) -> bool:
    fits = session.budget > 0 and len(session.transcript.prompt) + len(kept) < session.window
    if fits:
        session.transcript.begin_segment(kept)
    return fits
