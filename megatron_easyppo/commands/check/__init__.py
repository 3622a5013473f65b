"""`check`: what a run would make of its data and its tasks, found with no GPU and no weights."""
