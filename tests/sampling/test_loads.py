"""Which server each episode begins on. test_vllm.py moves episodes out of a real queue."""

from collections import Counter
from pathlib import Path

from megatron_easyppo.sampling.vllm.loads import ServerLoads
from megatron_easyppo.sampling.vllm.server import Server


def loads_of(*widths):
    return ServerLoads([Server("", "", 0, width, Path(), 1) for width in widths])


def test_servers_get_episodes_in_proportion_to_their_gpus():
    assert Counter(loads_of(1, 4, 2).place(range(14)).values()) == {0: 2, 1: 8, 2: 4}


def test_32_prompts_keep_64_servers_equally_busy():
    for together in (1, 8):
        loads = loads_of(*[1] * 64)
        groups = [loads.place(range(16 * group, 16 * group + 16), together) for group in range(32)]
        assert Counter(server for group in groups for server in group.values()) == dict.fromkeys(range(64), 8)
        assert {len(set(group.values())) for group in groups} == {16 // together}


def test_a_later_batch_begins_where_episodes_have_ended():
    loads = loads_of(1, 1)
    for number, server in loads.place(range(8)).items():
        if server == 1:
            loads.release(number)
    assert set(loads.place(range(8, 12)).values()) == {1}
