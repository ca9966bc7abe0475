"""Defaults and checks that several entry points share."""

import hmac
import os
from collections.abc import Mapping

from rollflow.errors import InvalidRequest

DEFAULT_GROUP = "weight_update_group"


def key_or_default(api_key: str | None) -> str | None:
    """An empty key is no key, whatever the variable says."""
    return os.environ.get("ROLLFLOW_API_KEY") if api_key is None else api_key


def bears_key(headers: Mapping[str, str], key: str) -> bool:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given, wanted = (own.encode(errors="surrogateescape") for own in (token.strip(), key))
    return scheme.lower() == "bearer" and hmac.compare_digest(given, wanted)


def check_count(name: str, count: object, least: int = 1) -> None:
    if type(count) is not int or count < least:
        raise InvalidRequest(f"{name} is a whole number from {least}, not {count!r}", param=name)


def check_load_format(load_format: object) -> None:
    if load_format not in (None, "direct", "flattened_bucket"):
        raise InvalidRequest("load_format is direct or flattened_bucket", param="load_format")
