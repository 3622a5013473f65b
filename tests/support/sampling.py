"""One turn for each seed of each prompt, straight from an engine."""

from dataclasses import dataclass

from megatron_easyppo import event_loop
from megatron_easyppo.sampling.requests import Request


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    seeds: list[int]


def generate(engine, groups, params, check=lambda: None):
    async def one(stream, prompt, seed):
        completion = await stream.generate(Request(prompt, params, seed))
        stream.close()
        return completion

    async def work():
        async with engine.sampling() as open_stream:
            samples = [[one(open_stream(n), g.prompt, seed) for seed in g.seeds] for n, g in enumerate(groups)]
            return await event_loop.gather(*(event_loop.gather(*group) for group in samples))

    return event_loop.run(event_loop.interruptible(work(), check))
