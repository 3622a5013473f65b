"""Data files, prompts, and the tasks that answer and score a model's turns."""
