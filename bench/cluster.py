"""A Ray cluster that keeps to this machine, for the benchmark and the tests."""

import contextlib
import os
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

# Ray reads these when it is imported. Despite its name, the first keeps Linux on loopback too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_AUTH_MODE"] = "token"
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"

import ray
from ray._private import ray_constants


@contextlib.contextmanager
def local_cluster(cpus: int, gpus: int = 0) -> Iterator[str]:
    """Yields its address. The counts are only Ray's book-keeping, and need no hardware."""
    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before this module, and would not keep to loopback")
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services, even with its statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        try:
            with mock.patch.dict(os.environ, HOME=home):
                ray.init(
                    "local",
                    num_cpus=cpus,
                    num_gpus=gpus,
                    object_store_memory=256 << 20,
                    include_dashboard=False,
                    # At Ray's usual niceness, any other busy process starves the workers.
                    _system_config={"prestart_worker_first_driver": False, "worker_niceness": 0},
                )
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()
