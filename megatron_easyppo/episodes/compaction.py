"""Showing the model an observation, which may fill its context. The episode then goes on in a new segment."""

from megatron_easyppo.data.conversation import Observation
from megatron_easyppo.episodes.dialogue import Dialogue


async def show_observation(dialogue: Dialogue, observation: Observation) -> bool:
    """Add the observation to the context, compacting that if it is full. Returns whether a reply still fits."""
    session = dialogue.session
    config, window = session.config, session.policy.window
    tokens = dialogue.encode(observation, dialogue.context[-1])
    if len(tokens) >= session.budget:
        session.transcript.leave_out_observation(tokens)
        return False
    needed = config.max_turn_tokens or 1
    summarises = config.max_context_tokens and config.compaction == "summary"
    if summarises:  # after the next turn, its observation, the request and a summary must still fit
        request = dialogue.encode(Observation("", observation.role), -1, config.summary_request)
        needed += config.max_observation_tokens + len(request) + needed
    needed = min(needed, session.budget - len(tokens))
    is_full = len(dialogue.context) + len(tokens) + needed > window
    if is_full and summarises:
        return await _continue_from_a_summary(dialogue, observation)
    if len(dialogue.prompt) + len(dialogue.exchanges[-1]) + len(tokens) >= window:
        return False
    dialogue.show(observation, tokens)
    if not is_full:
        return True
    return _continue_from(dialogue, _latest_exchanges(dialogue.exchanges, window - len(dialogue.prompt) - needed))


def _latest_exchanges(exchanges: list[list[int]], room: int) -> list[int]:
    """The tokens of the last exchange, and of as many before it as fit into half of `room`.

    The other half is left free, or every further turn would begin a segment.
    """
    kept, *earlier = reversed(exchanges)
    for exchange in earlier:
        if len(exchange) + len(kept) > room / 2:
            break
        kept = exchange + kept
    return kept


async def _continue_from_a_summary(dialogue: Dialogue, observation: Observation) -> bool:
    """Have the model write a summary, and begin a segment with the prompt, that summary and the last observation."""
    session = dialogue.session
    tokens = dialogue.encode(observation, dialogue.context[-1], session.config.summary_request)
    if len(tokens) >= dialogue.room:
        session.transcript.leave_out_observation(tokens)
        return False
    dialogue.show(observation, tokens)
    summary = await dialogue.write_summary()
    # An observation with no role goes on inside the model's message, which must therefore not have ended.
    drops_the_stop_token = not observation.role and summary[-1] in session.policy.stop_rule.stop_tokens
    kept = summary[:-1] if drops_the_stop_token else summary
    return _continue_from(dialogue, kept + dialogue.encode(observation, summary[-1]))


def _continue_from(dialogue: Dialogue, kept: list[int]) -> bool:
    """Begin a segment with the prompt and the `kept` tokens, if they leave room for a reply.

    Returns whether they do.
    """
    fits = dialogue.session.budget > 0 and len(dialogue.prompt) + len(kept) < dialogue.session.policy.window
    if fits:
        dialogue.begin_segment(kept)
    return fits
