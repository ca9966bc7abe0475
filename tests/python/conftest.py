"""Servers for the tests. ROLLFLOW names the binary."""

import contextlib
import os
from pathlib import Path

import pytest

from tools.serving import serving

BINARY = Path(os.environ.get("ROLLFLOW", Path(__file__).parents[2] / "target/release/rollflow"))


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda flags="": stack.enter_context(serving(BINARY, *flags.split()))


@pytest.fixture(scope="module")
def server():
    with serving(BINARY) as running:
        yield running
