"""Writes JSON that stays small and still reads well in a diff."""

import json
from pathlib import Path
from typing import Any


def layout(value: Any, depth: int, indent: str = "") -> str:
    """Gives each entry a line down to `depth`, and keeps what is deeper on that line."""
    if depth == 0 or not isinstance(value, dict | list) or not value:
        return json.dumps(value, separators=(",", ":"))
    inner = indent + " "
    if isinstance(value, dict):
        entries = [f"{json.dumps(k)}: {layout(v, depth - 1, inner)}" for k, v in value.items()]
    else:
        entries = [layout(item, depth - 1, inner) for item in value]
    opening, closing = "{}" if isinstance(value, dict) else "[]"
    return f"{opening}\n{inner}" + f",\n{inner}".join(entries) + f"\n{indent}{closing}"


def write_json(path: Path, value: Any, depth: int = 1) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(layout(value, depth) + "\n")
