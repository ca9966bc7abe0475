"""The command line, which starts the engine and then the front."""

import argparse
import asyncio
import ipaddress
import json
import os
import socket
import subprocess
from typing import Any

from rollflow import Engine
from rollflow._engine import find_binary
from rollflow.errors import InvalidRequest, StartFailed
from rollflow.sglang_server._proxy import Access, Proxy
from rollflow.sglang_server._server import BACKLOG, Server

RESOLVE_SECONDS = 600
# These configure the front, and are not passed to its engine.
FRONT_OPTIONS = ("host", "port", "api_key")


def serve(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "python -m rollflow.sglang_server",
        description="Serves rollflow with SGLang's routes for broadcast and pickled weights.",
        epilog="Every other flag is as in `rollflow serve --help`.",
        allow_abbrev=False,
    )
    parser.add_argument("--api-key", default=os.environ.get("ROLLFLOW_API_KEY"))
    parser.add_argument("--config", help="a TOML or JSON file of options")
    parsed, _ = parser.parse_known_args(arguments)
    options = resolve(arguments)
    with listen(options["host"]["value"], options["port"]["value"]) as listener:
        access = access_for(listener, options, parsed.api_key)
        flags = {
            name: given["value"]
            for name, option in options.items()
            for given in option["given"]
            if given["source"] == "flag" and name not in FRONT_OPTIONS
        }
        # With an explicit level, the engine's whole log is shown, as by `rollflow serve`.
        flags["log_level"] = options["log_level"]["value"]
        # Only now, so that a wrong command line is refused without waiting for PyTorch to load.
        from rollflow.sglang_server._routes import Routes

        with Engine(config=parsed.config, **flags) as engine:
            routes = Routes(engine, Proxy(engine, access))
            asyncio.run(Server(engine, routes.handle).run_until_stopped(listener))


def resolve(arguments: list[str]) -> dict[str, Any]:
    """Asks the binary, so that flags, variables and files mean what they do in `rollflow serve`."""
    command = [find_binary(None), "config", "--json", *arguments]
    try:
        process = subprocess.run(command, capture_output=True, text=True, timeout=RESOLVE_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartFailed(f"the options could not be resolved: {error}") from None
    if process.returncode:
        cause = process.stderr.rpartition("error: ")[2].partition("\nUsage:")[0].strip()
        raise (InvalidRequest if process.returncode == 2 else StartFailed)(cause)
    options: dict[str, Any] = json.loads(process.stdout)["options"]
    return options


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host.strip("[]"), port, 0, socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except OSError as error:
        raise StartFailed(f"cannot listen on {host}:{port}: {error.strerror}") from None


def access_for(listener: socket.socket, options: dict[str, Any], key: str | None) -> Access:
    value = {name: option["value"] for name, option in options.items()}
    if value["api_key"] is not None:
        if not key:
            raise InvalidRequest("the front takes its key from --api-key or ROLLFLOW_API_KEY only")
        return Access(api_key=key)
    if ipaddress.ip_address(listener.getsockname()[0]).is_loopback:
        names = ["localhost", value["host"], *(value["allowed_hosts"] or ())]
        return Access(hosts=frozenset(name.lower() for name in names))
    if not value["allow_unauthenticated_control"]:
        raise InvalidRequest(
            "off loopback, weights can be sent only with --api-key or "
            "--allow-unauthenticated-control"
        )
    return Access()
