"""The Megatron modules of each kind of block. `stack.py` lists them."""
