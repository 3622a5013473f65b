"""The `verify` command, which rehearses a job, or tests a machine or a cluster on tiny models."""
