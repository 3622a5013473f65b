"""The Megatron-Core models: how they are built, split over ranks, run, optimised and offloaded."""
