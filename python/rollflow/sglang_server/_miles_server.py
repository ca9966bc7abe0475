"""The front as Miles needs it, in a process that lives as long as the one that starts it."""

import asyncio
import contextlib
import dataclasses
import json
import os
import select
import subprocess
import sys
import threading
import warnings
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import Response

from rollflow import Engine
from rollflow._engine import stop
from rollflow.errors import RollflowError, StartFailed
from rollflow.sglang_server._fields import Fields, error_response
from rollflow.sglang_server._launch import listen
from rollflow.sglang_server._miles_settings import DTYPES, Settings
from rollflow.sglang_server._proxy import Access, Proxy
from rollflow.sglang_server._routes import JSON_BYTES, Routes
from rollflow.sglang_server._server import Server

ROLLOUT = "/rollout/generate"
START_SECONDS = 3600
# Lets the engine's own deadline come first, since its error has the log.
GRACE_SECONDS = 120


class MilesRoutes(Routes):
    """Miles' router is on another node and sends no key, so rollouts alone do without one."""

    def __init__(self, engine: Engine, api_key: str, flow_shift: float | None) -> None:
        super().__init__(engine, Proxy(engine, Access(api_key=api_key)))
        self.api_key = api_key
        self.defaults = {} if flow_shift is None else {"flow_shift": flow_shift}

    async def handle(self, request: Request) -> Response:
        if (request.method, request.scope["raw_path"]) != ("POST", ROLLOUT.encode()):
            return await super().handle(request)
        try:
            async with self.bodies.read(request, JSON_BYTES) as sent:
                body = json.dumps(self.defaults | Fields(sent)).encode()
                headers = request.headers.mutablecopy()
                headers["authorization"] = f"Bearer {self.api_key}"
                headers["content-length"] = str(len(body))
                keyed = Request({**request.scope, "headers": headers.raw})
                return await self.proxy.forward(keyed, body)
        except RollflowError as error:
            return error_response(error)


def start(
    settings: Settings, host: str, port: int, api_key: str, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    """Returns once the server is ready. The key goes through a pipe, where others cannot see it."""
    process = subprocess.Popen(
        [sys.executable, "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=environment,
    )
    assert process.stdin and process.stdout
    try:
        launch = [dataclasses.asdict(settings), host, port, api_key]
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps(launch, default=str).encode() + b"\n")
            process.stdin.flush()
        deadline = settings.options.get("start_timeout", START_SECONDS) + GRACE_SECONDS
        if not select.select([process.stdout], [], [], deadline)[0]:
            raise StartFailed(f"the server was not ready in {deadline} s")
        if not (line := process.stdout.readline()).startswith(b"http://"):
            cause = (line + process.stdout.read()).decode(errors="replace").strip()
            raise StartFailed(cause or "the server ended; its error is in the log above")
    except BaseException:
        stop(process, os.getpid())
        raise
    return process


def exit_with_parent() -> None:
    """Standard input closes however the parent ends. The engine then follows this process."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def warn_of_dtype(settings: Settings, used: str | None) -> None:
    """Miles' SD3 recipe is in fp16, and a GPU engine is always in bf16."""
    if settings.options.get("dtype") in DTYPES.values() and used != settings.options["dtype"]:
        warnings.warn(f"the engine uses {used}, not {settings.options['dtype']}", stacklevel=1)


def main() -> int:
    fields, host, port, api_key = json.loads(sys.stdin.readline())
    settings = Settings(**fields)
    threading.Thread(target=exit_with_parent, daemon=True).start()
    with contextlib.ExitStack() as stack:
        try:
            listener = stack.enter_context(listen(host, port))
            engine = stack.enter_context(Engine(**settings.options))
        except RollflowError as error:
            print(error, flush=True)
            return 1
        warn_of_dtype(settings, engine._server_info["dtype"])
        routes = MilesRoutes(engine, api_key, settings.flow_shift)
        asyncio.run(Server(engine, routes.handle).run_until_stopped(listener))
    return 0


if __name__ == "__main__":
    sys.exit(main())
