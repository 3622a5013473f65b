"""Export a checkpoint, or a run's latest, as an HF folder with its tokenizer and chat template.

python tools/megatron_to_hf.py runs/aime exports/aime [--critic]
"""

import sys

from megatron_easyppo.commands.cli import main

if __name__ == "__main__":
    main(["convert", *sys.argv[1:], "--to=hf"])
