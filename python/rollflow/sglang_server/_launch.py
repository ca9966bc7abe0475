"""The command line, and the lives of the front and its engine."""

import argparse
import asyncio
import contextlib
import ipaddress
import json
import os
import signal
import socket
import subprocess
from typing import Any

from aiohttp import web

from rollflow import Engine
from rollflow._engine import find_binary
from rollflow.errors import InvalidRequest, StartFailed, Unavailable
from rollflow.sglang_server._relay import Access, Relay
from rollflow.sglang_server._routes import Routes

RESOLVE_SECONDS = 600
WATCH_SECONDS = 0.5
# For passing on the last replies of an engine that has ended.
LAST_REPLY_SECONDS = 5
OURS = ("host", "port", "api_key")


def serve(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m rollflow.sglang_server",
        description="Serves rollflow with SGLang's routes for broadcast and pickled weights.",
        epilog="Every other flag is as in `rollflow serve --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("--api-key", default=os.environ.get("ROLLFLOW_API_KEY"))
    parser.add_argument("--config", help="a TOML or JSON file of options")
    own, _ = parser.parse_known_args(arguments)
    options = resolve(arguments)
    with listen(options["host"]["value"], options["port"]["value"]) as listener:
        access = access_to(listener, options, own.api_key)
        flags = {
            name: given["value"]
            for name, option in options.items()
            for given in option["given"]
            if given["source"] == "flag" and name not in OURS
        }
        # Named, so that this server shows all of its log, as `rollflow serve` does.
        flags["log_level"] = options["log_level"]["value"]
        with Engine(config=own.config, **flags) as engine:
            asyncio.run(run(engine, listener, access))


def resolve(arguments: list[str]) -> dict[str, Any]:
    """By the binary, so that flags, variables and files mean what they mean to it."""
    command = [find_binary(None), "config", "--json", *arguments]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=RESOLVE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartFailed(f"the options could not be resolved: {error}") from None
    if done.returncode:
        cause = done.stderr.rpartition("error: ")[2].partition("\nUsage:")[0].strip()
        raise (InvalidRequest if done.returncode == 2 else StartFailed)(cause)
    options: dict[str, Any] = json.loads(done.stdout)["options"]
    return options


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=4096)
    except OSError as error:
        raise StartFailed(f"cannot listen on {host}:{port}: {error.strerror}") from None


def access_to(listener: socket.socket, options: dict[str, Any], key: str | None) -> Access:
    value = {name: option["value"] for name, option in options.items()}
    if value["api_key"] is not None:
        if not key:
            raise InvalidRequest("the front takes its key from --api-key or ROLLFLOW_API_KEY only")
        return Access(key=key)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        names = ["localhost", value["host"], *(value["allowed_hosts"] or ())]
        return Access(hosts=frozenset(name.lower() for name in names))
    if not value["allow_unauthenticated_control"]:
        raise InvalidRequest(
            "off loopback, weights can be sent only with --api-key or "
            "--allow-unauthenticated-control"
        )
    return Access()


async def run(engine: Engine, listener: socket.socket, access: Access) -> None:
    stopped = asyncio.Event()

    def stop() -> None:
        # The engine drains at the first signal, and gives up at the second.
        engine._process.terminate()
        stopped.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop)
    async with Relay(engine, access) as relay:
        runner = web.ServerRunner(
            # Cancelling closes the engine's connection too, which ends a request's work.
            web.Server(
                Routes(engine, relay).handle,
                handler_cancellation=True,
                access_log=None,
                # It also ends a connection whose request's headers never finish.
                keepalive_timeout=relay.client_timeout,
            ),
            shutdown_timeout=engine._server_info["drain_timeout"],
        )
        await runner.setup()
        try:
            await web.SockSite(runner, listener, backlog=4096).start()
            host, port, *_ = listener.getsockname()
            print(f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}", flush=True)
            while not stopped.is_set():
                if (status := engine._process.poll()) is not None:
                    raise Unavailable(f"the engine ended with status {status}")
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(stopped.wait(), WATCH_SECONDS)
        finally:
            closing = asyncio.create_task(runner.cleanup())
            while not closing.done() and engine._process.poll() is None:
                await asyncio.wait([closing], timeout=WATCH_SECONDS)
            await asyncio.wait([closing], timeout=LAST_REPLY_SECONDS)
