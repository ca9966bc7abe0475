"""Servers for the tests. ROLLFLOW names the binary."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tools.records import recipe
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
def twin(tmp_path_factory):
    """The small twin of SD3.5-medium, in a folder."""
    folder = tmp_path_factory.mktemp("twin") / "model"
    shutil.copytree(Path(__file__).parents[1] / "records/twins/sd3.5-medium", folder)
    recipe.write_weights(folder)
    return folder
