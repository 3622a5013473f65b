"""Data files, prompts and rewards."""
