"""The maths: tensor functions over a batch's actions, which import neither Megatron nor vLLM."""
