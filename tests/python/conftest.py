"""Servers for the tests. ROLLFLOW names the binary."""

import contextlib
import os
from pathlib import Path

import pytest

from tools.records import twins
from tools.serving import serving

# Routes take hub ids, and the fuzzer makes them up.
os.environ["HF_HUB_OFFLINE"] = "1"

BINARY = Path(os.environ.get("ROLLFLOW", Path(__file__).parents[2] / "target/release/rollflow"))


@pytest.fixture
def start():
    with contextlib.ExitStack() as stack:
        yield lambda flags="": stack.enter_context(serving(BINARY, *flags.split()))


@pytest.fixture(scope="module")
def server():
    with serving(BINARY) as running:
        yield running


@pytest.fixture(scope="session")
def twin(request, tmp_path_factory):
    """The folder of SD3.5-medium's small twin, or of the one that the test names."""
    return twins.build(getattr(request, "param", "sd3.5-medium"), tmp_path_factory.mktemp("twin"))
