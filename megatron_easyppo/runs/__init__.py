"""The run folder: checkpoints, metrics, and resuming from them."""
