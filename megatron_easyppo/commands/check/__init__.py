"""The `check` command, which tests a job's data, rewards and tools without a GPU or model weights."""
