import contextlib
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import BINARY

from tools.memory_cap import MIB, capped, reserved_bytes
from tools.records import twins
from tools.serving import serving, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
REFUSALS = {408, 409, 413, 429, 503}


def language_model(parent):
    """The Qwen3 twin, with room for long prompts."""
    folder = twins.build("qwen3", parent)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_scaling"]
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 8192}))
    return folder


@contextlib.contextmanager
def within_budget(mebibytes, *flags):
    """A server that may grow by two budgets, and must have released everything at the end."""
    with serving(BINARY, "--memory-budget-bytes", f"{mebibytes}MiB", *map(str, flags)) as served:
        served.http.get("/health_generate").raise_for_status()
        with capped(served, 2 * mebibytes * MIB):
            yield served
            wait_until(lambda: served.load() == (0, 0) and reserved_bytes(served) == 0)


def at_once(count, call):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: call(), range(count)))
