"""Convert a hub model or an HF folder into a Megatron checkpoint that `model.path` accepts.

python tools/hf_to_megatron.py Qwen/Qwen3-8B models/qwen3-8b
"""

import sys

from megatron_easyppo.commands.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:], "--to=megatron"])
