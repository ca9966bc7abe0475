"""Servers for the tests. ROLLFLOW names the binary."""

import contextlib
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tools.records import twins
from tools.serving import serving

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# The tests expect the CPU's results, whatever the machine has.
os.environ["CUDA_VISIBLE_DEVICES"] = ""

BINARY = Path(os.environ.get("ROLLFLOW", Path(__file__).parents[2] / "target/release/rollflow"))

# For the package's engines, and for scripts that the tests start.
os.environ["ROLLFLOW"] = str(BINARY)
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parents[2] / "python"), os.environ.get("PYTHONPATH")])
)


@pytest.fixture
def no_gradients():
    import torch

    with torch.no_grad():
        yield


@pytest.fixture
def seeded():
    import torch

    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def offline_servers():
    """Routes take hub ids, and the fuzzer makes them up. huggingface_hub has read the variable
    already, so this process stays online. Set on import, xdist's workers would inherit it."""
    os.environ["HF_HUB_OFFLINE"] = "1"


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


@pytest.fixture(scope="session")
def smol_folder():
    try:
        return snapshot_download(
            SMOL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"]
        )
    except OSError as error:
        if "CI" in os.environ:
            raise
        pytest.skip(f"{SMOL} cannot be downloaded: {error}")


@pytest.fixture(scope="module")
def smol(smol_folder):
    # Its whole context. Clearing the default KV cache takes longer than loading the weights.
    flags = ("--model", smol_folder, "--served-model-name", SMOL, "--max-total-tokens", "8192")
    with serving(BINARY, *flags) as running:
        yield running


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A folder for models that many tests share."""
    return tmp_path_factory.mktemp("models")
