"""`plan`: what a job needs, worked out from its config and the models' config.json alone."""
