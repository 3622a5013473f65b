"""Episodes whose task has a `run` of its own, which reaches the policy through OpenAI's chat completions API."""
