"""The run folder: checkpoints, metrics and the progress display."""
