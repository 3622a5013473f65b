"""vLLM's servers: how they are started, asked for samples and sent new weights."""
