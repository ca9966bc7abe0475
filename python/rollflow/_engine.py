"""A private server that lives as long as its owner."""

import contextlib
import importlib.util
import json
import logging
import os
import queue
import secrets
import shutil
import subprocess
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from rollflow._client import TIMEOUT, Client
from rollflow._logs import LogForwarder, logger
from rollflow._message import to_json
from rollflow._results import Framework, check_framework
from rollflow._transport import Transport
from rollflow.errors import InvalidRequest, StartFailed

STOP_SECONDS = 5
CHECK_SECONDS = 60
CLIENT_KEYWORDS = ("tensors", "timeout", "start_timeout", "binary", "config")


class Engine(Client):
    """Starts `rollflow serve` on a free port, with a random key.

    Other keywords are the server's options. An unknown one is a warning, or with
    `strict_config=True` an error. The server stops with `close`, or when this process ends.
    Its log goes to the logger `rollflow`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        tensors: Framework = "numpy",
        timeout: float = TIMEOUT,
        start_timeout: float = 3600,
        binary: str | os.PathLike[str] | None = None,
        config: str | os.PathLike[str] | None = None,
        **options: Any,
    ) -> None:
        check_framework(tensors)
        options = server_options(options)
        if options.get("node_rank"):
            raise InvalidRequest(
                "only node 0 has an API; start the others with `rollflow serve`", param="node_rank"
            )
        random_key = secrets.token_urlsafe(24)
        defaults: dict[str, Any] = {"host": "127.0.0.1", "port": 0, "api_key": random_key}
        log = LogForwarder(show_all="log_level" in options)
        if logger.isEnabledFor(logging.DEBUG):
            defaults["log_level"] = "debug"
        options = defaults | {"model": model} | options | {"log_format": "json"}
        keywords = to_json(options)
        command = [find_binary(binary), "serve", f"--launched-by={os.getpid()}"]
        process = spawn(command + ([f"--config={os.fspath(config)}"] if config else []))
        self._process = process
        self.pid = process.pid
        self._stop = weakref.finalize(self, stop, process, os.getpid())
        try:
            url = wait_for_url(process, log, keywords, start_timeout)
            transport = Transport(url, options["api_key"], timeout)
            is_linux = sys.platform == "linux"
            super().__init__(transport, tensors, "shared_memory" if is_linux else "http")
            for warning in self._server_info["config"]["warnings"]:
                warnings.warn(warning, stacklevel=2)
        except BaseException:
            self._stop()
            raise

    def close(self) -> None:
        self._stop()
        super().close()


def server_options(keywords: Mapping[str, Any]) -> dict[str, Any]:
    options = {k: v for k, v in keywords.items() if v is not None and k not in CLIENT_KEYWORDS}
    if isinstance(options.get("log_level"), int):
        options["log_level"] = logging.getLevelName(options["log_level"] or logging.DEBUG).lower()
    return options


def check_keywords(keywords: Mapping[str, Any]) -> list[str]:
    """The warnings of an `Engine` with these keywords, for a caller whose engines run elsewhere.

    A `binary` or a `config` that is only on their machines is left to them.
    """
    paths = {name: keywords.get(name) for name in ("binary", "config")}
    local = {name: os.fspath(path) for name, path in paths.items() if path and os.path.isfile(path)}
    command = [find_binary(local.get("binary")), "config", "--check-keywords"]
    command += [f"--config={local['config']}"] if "config" in local else []
    options = to_json(server_options(keywords))
    try:
        result = subprocess.run(command, input=options, capture_output=True, timeout=CHECK_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise StartFailed(f"the options could not be checked: {error}") from None
    if result.returncode:
        raise StartFailed(result.stderr.decode(errors="replace").strip().removeprefix("error: "))
    return list(json.loads(result.stdout))


def find_binary(given: str | os.PathLike[str] | None) -> str:
    if given := given or os.environ.get("ROLLFLOW"):
        return os.fspath(given)
    # The wheel's binary comes first, as its environment need not be the active one.
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("rollflow") or ():
            if file.name == "rollflow" and os.path.isfile(path := str(file.locate())):
                return path
    if found := shutil.which("rollflow"):
        return found
    raise StartFailed("there is no rollflow binary: install the wheel, or name one in ROLLFLOW")


def environment() -> dict[str, str]:
    """Names the folders of this Python's NVIDIA wheels, which the binary may not find by itself."""
    nvidia = importlib.util.find_spec("nvidia")
    folders = (nvidia and nvidia.submodule_search_locations) or ()
    roots = [str(Path(folder).parent) for folder in folders]
    return os.environ | {"PYTHONPATH": os.pathsep.join([*roots, os.environ.get("PYTHONPATH", "")])}


def spawn(command: list[str]) -> subprocess.Popen[bytes]:
    pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = environment()
    try:
        # In a new session, Ctrl-C interrupts the caller and leaves the server running.
        return subprocess.Popen(command, bufsize=0, env=env, start_new_session=True, **pipes)
    except OSError as error:
        raise StartFailed(f"{command[0]} cannot be run: {error.strerror}") from None


def wait_for_url(
    process: subprocess.Popen[bytes], log: LogForwarder, keywords: bytes, seconds: float
) -> str:
    lines: queue.Queue[bytes] = queue.Queue(1)

    def send_options_and_read_url() -> None:
        assert process.stdin and process.stdout
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(keywords)
        with process.stdout:
            lines.put(process.stdout.readline())

    reader = threading.Thread(target=log.run, args=(process.stderr,), daemon=True)
    reader.start()
    threading.Thread(target=send_options_and_read_url, daemon=True).start()
    try:
        url = lines.get(timeout=seconds).decode(errors="replace").strip()
    except queue.Empty:
        recent = "\n".join(log.recent.copy())
        raise StartFailed(f"the server was not ready in {seconds} s\n{recent}") from None
    if url.startswith("http://"):
        return url
    reader.join(STOP_SECONDS)
    stop(process, os.getpid())
    ending = [f"the server ended with status {process.returncode}", *log.recent.copy()]
    raise StartFailed(log.last_error or "\n".join(ending))


def stop(process: subprocess.Popen[bytes], owner: int) -> None:
    """The server has nothing to save, so it is killed. A fork of its owner leaves it alone."""
    if os.getpid() == owner:
        process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
