"""The `plan` command, which estimates a job's memory from its config and the models' config.json alone."""
