"""A server's log, passed on to `logging` under the logger `rollflow`."""

import json
import logging
from collections import deque
from typing import IO, Any

logger = logging.getLogger("rollflow")

LEVELS = {
    "error": logging.ERROR,
    "warning": logging.WARNING,
    "info": logging.INFO,
    "debug": logging.DEBUG,
}


class LogForwarder:
    """Reads a server's JSON lines. Each record has the line's fields in its `fields` attribute.

    A program that has not set up `logging` still sees start-up on standard error, since that names
    the device and any download. After that it sees warnings, or all of a level that it chose.
    """

    def __init__(self, show_all: bool) -> None:
        self.recent: deque[str] = deque(maxlen=20)
        self.last_error: str | None = None
        self._show_all = show_all
        self._is_starting = True

    def run(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                self._forward(line.decode(errors="replace").rstrip())

    def _forward(self, line: str) -> None:
        try:
            fields: dict[str, Any] = json.loads(line)
            level, message = LEVELS[fields.pop("level")], fields.pop("message")
            del fields["time"]
        except (ValueError, LookupError, TypeError, AttributeError):
            # A panic, a refusal of the options themselves, or one of NVIDIA's libraries.
            level = logging.ERROR if line.startswith("error: ") else logging.WARNING
            fields, message = {}, line.removeprefix("error: ")
        text = " ".join([message, *(f"{name}={value}" for name, value in fields.items())])
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
        self.recent.append(text)
        if level == logging.ERROR:
            self.last_error = text
        # `Engine` raises ignored options as Python warnings.
        if not message.startswith("ignored in "):
            self._emit(level, text, fields)
        self._is_starting &= message != "ready"

    def _emit(self, level: int, text: str, fields: dict[str, Any]) -> None:
        if logger.hasHandlers():
            logger.log(level, "%s", text, extra={"fields": fields})
            return
        # An error during start-up is raised instead.
        is_shown = level < logging.ERROR if self._is_starting else level >= logging.WARNING
        if logging.lastResort and level >= logger.level and (is_shown or self._show_all):
            logging.lastResort.handle(logging.makeLogRecord({"msg": f"rollflow: {text}"}))
