"""What the fleet's engines hold beyond their checkpoint, kept so that a new one can catch up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from rollflow.errors import InvalidRequest

TAGS = ("weights", "kv_cache", "cuda_graph")
# A worker's method and its arguments. Tensors are references into Ray's object store.
Order = tuple[Any, ...]


class Ledger:
    def __init__(self, version: str, own_adapters: Sequence[str], keeps_tensors: bool) -> None:
        self.keeps_tensors, self.highest = keeps_tensors, 0
        self.set_version(version)
        self.asleep: set[str] = set()
        # By tensor, the bucket with its latest value. Ray frees one that is no longer named.
        self.weights: dict[str, Any] = {}
        self.staged: dict[str, Any] | None = None
        # Those that the engines were started with, and still have under some contents.
        self.own_adapters = set(own_adapters)
        self.adapters: dict[str, Any] = {}
        # The last to become the only active one. Even once unloaded, it has displaced the others.
        self.activated: tuple[Any, str] | None = None
        self.is_activated_loaded = False

    def next_version(self, given: str | int | None) -> str:
        """Counted here, as an engine that was restarted would count from its own start."""
        if given is not None and type(given) not in (str, int):
            raise InvalidRequest(f"a version is text or a whole number, not {given!r}")
        return str(self.highest + 1 if given is None else given)

    def set_version(self, version: str) -> None:
        self.version = version
        if version.isascii() and version.isdigit():
            self.highest = max(self.highest, int(version))

    def stage(self, bucket: Any, names: Sequence[str]) -> None:
        if self.keeps_tensors and self.staged is not None:
            self.staged |= dict.fromkeys(names, bucket)

    def commit(self, version: str) -> None:
        self.weights |= self.staged or {}
        self.staged = None
        self.set_version(version)

    def put_adapter(self, adapter: Any, name: str, activate: bool, version: str) -> None:
        if self.keeps_tensors:
            self.adapters[name] = adapter
            if activate:
                self.activated, self.is_activated_loaded = (adapter, name), True
        self.set_version(version)

    def unload_adapter(self, name: str, version: str) -> None:
        self.adapters.pop(name, None)
        self.own_adapters.discard(name)
        if self.activated and self.activated[1] == name:
            self.is_activated_loaded = False
        self.set_version(version)

    def catching_up(self) -> Iterator[Order]:
        yield "reset", sorted(self.own_adapters)
        if self.weights:
            yield from staging(self.weights)
            yield "commit", self.version
        if self.activated:
            yield "put_adapter", *self.activated, True, self.version
            if not self.is_activated_loaded:
                yield "unload_adapter", self.activated[1], self.version
        for name, adapter in self.adapters.items():
            if (adapter, name) != self.activated:
                yield "put_adapter", adapter, name, False, self.version
        yield "set_version", self.version
        if self.asleep:
            yield "sleep", sorted(self.asleep), 1
        if self.staged is not None:
            yield from staging(self.staged)


def staging(weights: dict[str, Any]) -> Iterator[Order]:
    names = defaultdict(list)
    for name, bucket in weights.items():
        names[bucket].append(name)
    yield ("begin",)
    yield from (("stage", bucket, own) for bucket, own in names.items())


def tags_in(tags: Sequence[str] | str | None) -> set[str]:
    """As the engine reads them: none means all."""
    listed = [tags] if isinstance(tags, str) else [] if tags is None else tags
    if not isinstance(listed, list | tuple | set) or any(own not in TAGS for own in listed):
        raise InvalidRequest(f"tags is a list of any of {list(TAGS)}, not {tags!r}", param="tags")
    return set(listed or TAGS)
