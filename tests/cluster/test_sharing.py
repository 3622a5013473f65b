"""What rank 0 hands to the others."""

import torch
from support.ranks import on_ranks


def awkward_tensors():
    grid = torch.arange(24).view(4, 6)
    kinds = [grid.to(dtype) for dtype in (torch.bool, torch.int32, torch.bfloat16, torch.float64)]
    return [*kinds, grid, grid, grid.T, grid[1:3, ::2], grid[:, :1], grid[2, 3], grid[:0]]


def received_by_all(world):
    value = world.from_leader(lambda: ("first", {"tensors": awkward_tensors()}, "last"))
    return world.on_all(lambda: value)


def test_tensors_of_any_dtype_and_layout_arrive_whole_and_in_their_places():
    for first, middle, last in on_ranks(3, received_by_all):
        assert (first, last) == ("first", "last")
        torch.testing.assert_close(middle["tensors"], awkward_tensors(), rtol=0, atol=0)
