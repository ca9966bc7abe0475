"""Miles' rollout engine, with rollflow in place of SGLang.

In `miles/ray/rollout.py`, import `SGLangDiffusionEngine` from here.
"""

import argparse
import os
import secrets
from typing import Any

import httpx
from miles.backends.sglang_diffusion_utils import arguments, sglang_diffusion_engine

from rollflow._engine import stop
from rollflow._transport import raise_for_status
from rollflow.sglang_server import _miles_server
from rollflow.sglang_server._miles_settings import Settings

ROUTER_SECONDS = 60
# A commit or a sleep has its own, shorter deadline in the engine.
CONTROL_SECONDS = 3600


class SGLangDiffusionEngine(sglang_diffusion_engine.SGLangDiffusionEngine):  # type: ignore[misc]
    """Starts rollflow on the actor's GPUs. Only this actor can change its weights or stop it."""

    def _init_normal(self, *_: Any) -> None:
        defaults = arguments.add_sglang_diffusion_arguments(argparse.ArgumentParser())
        settings = Settings.from_arguments(self.args, defaults.parse_args([]))
        self._api_key = secrets.token_urlsafe(24)
        self._url = f"http://{self.server_host}:{self.server_port}"
        environment = settings.environment(self.base_gpu_id, os.environ)
        self.process = _miles_server.start(
            settings, self.server_host, self.server_port, self._api_key, environment
        )
        try:
            httpx.post(
                f"http://{self.router_ip}:{self.router_port}/add_worker",
                params={"url": self._url},
                timeout=ROUTER_SECONDS,
                trust_env=False,
            ).raise_for_status()
        except BaseException:
            stop(self.process, os.getpid())
            raise

    def _make_request(self, endpoint: str, payload: dict[str, Any] | None = None) -> Any:
        reply = httpx.post(
            f"{self._url}/{endpoint}",
            json=payload or {},
            headers={"authorization": f"Bearer {self._api_key}"},
            timeout=CONTROL_SECONDS,
            trust_env=False,
        )
        raise_for_status(reply.status_code, reply.content)
        return reply.json()

    def shutdown(self) -> None:
        """Miles stops its server only if the router agrees, which would leave the GPU in use."""
        try:
            super().shutdown()
        finally:
            stop(self.process, os.getpid())
