"""One turn for each seed of each prompt, straight from an engine."""

import asyncio
from dataclasses import dataclass

from megatron_easyppo.sampling.engine import Request, carry_on


@dataclass(frozen=True)
class Group:
    prompt: list[int]
    seeds: list[int]


def generate(engine, groups, sampling, check=carry_on):
    async def one(sampler, index, seed):
        with sampler.line(index) as sample:
            return await sample(Request(groups[index].prompt, sampling, seed))

    async def work(sampler):
        samples = [[one(sampler, index, seed) for seed in group.seeds] for index, group in enumerate(groups)]
        return await asyncio.gather(*(asyncio.gather(*group) for group in samples))

    return engine.run(work, check)
