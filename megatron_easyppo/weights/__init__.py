"""Models on disk: their folders, families and conversion. Nothing here imports Megatron."""
