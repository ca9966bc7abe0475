"""Defaults and checks that several entry points share."""

import os

from rollflow.errors import InvalidRequest

DEFAULT_GROUP = "weight_update_group"


def key_or_default(api_key: str | None) -> str | None:
    """An empty key is no key, whatever the variable says."""
    return os.environ.get("ROLLFLOW_API_KEY") if api_key is None else api_key


def check_count(name: str, count: object, minimum: int = 1) -> None:
    if type(count) is not int or count < minimum:
        raise InvalidRequest(f"{name} is a whole number from {minimum}, not {count!r}", param=name)


def check_load_format(load_format: object) -> None:
    if load_format not in (None, "direct", "flattened_bucket"):
        raise InvalidRequest("load_format is direct or flattened_bucket", param="load_format")
