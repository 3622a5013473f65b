"""Actor, critic and reference as Megatron-Core models, and their weights on disk."""
