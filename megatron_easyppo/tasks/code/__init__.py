"""Tasks that run what a model wrote, and the sandbox that they run it in."""
