"""PPO with a critic for LLMs. The commands, config keys and run folder are public; every module here is internal."""
