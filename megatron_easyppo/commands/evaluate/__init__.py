"""`eval`: a model's scores on the evaluation files, with training's own template, sampler and reward."""
