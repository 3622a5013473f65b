"""What a test does when the machine lacks something that it needs."""

import os
from importlib.util import find_spec

import pytest


def unavailable(reason):
    """A user's machine may lack what a test needs. CI may not."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_library(name):
    if find_spec(name) is None:
        unavailable(f"needs {name}")
