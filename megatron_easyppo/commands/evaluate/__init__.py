"""The `eval` command, which scores a model with the same chat template, sampler and reward as training."""
