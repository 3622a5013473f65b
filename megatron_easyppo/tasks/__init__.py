"""The tasks that answer and score a model's turns, and the processes in which they run."""
