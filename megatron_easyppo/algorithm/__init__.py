"""The actor and the critic: what a step trains them towards, and their updates."""
