"""The kinds of layer that model families are made of. `trainer/layers/` has the Megatron modules of each."""
