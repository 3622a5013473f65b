"""`make test-gpu` works in a plain torch image, which has none of the package's extras."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
HIDE_THE_EXTRAS = """
import sys

hidden = ["playwright", "wandb", "vllm", "transformer_engine", "apex", "fla", "unearth", "hatchling"]
hidden += ["openai", "agents", "minisweagent", "mcp"]
sys.modules.update(dict.fromkeys(hidden))
print("The extras are hidden.")
"""


def test_every_file_is_collected_without_the_extras_or_pytests_plugins(tmp_path):
    """The caller's PYTHONPATH hides the libraries, so the target must keep it."""
    (tmp_path / "sitecustomize.py").write_text(HIDE_THE_EXTRAS)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_ADDOPTS": "-p no:cacheprovider",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = ["make", "test-gpu", f"PYTHON={sys.executable}"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "The extras are hidden." in done.stdout
    assert re.search(r"^SKIPPED .*needs 1 CUDA device", done.stdout, re.MULTILINE)
