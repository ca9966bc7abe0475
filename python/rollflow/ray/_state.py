"""What the fleet's engines hold beyond their checkpoint, kept so that a new one can catch up."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rollflow.errors import InvalidRequest

TAGS = ("weights", "kv_cache", "cuda_graph")
# A worker's method and its arguments. Tensors are references into Ray's object store.
WorkerCall = tuple[Any, ...]


@dataclass
class BaseCommit:
    version: str


@dataclass
class AdapterCommit:
    name: str
    adapter: Any
    version: str
    # True of the last adapter to be activated. Even once unloaded, it has deactivated the others.
    activates: bool
    is_unloaded: bool = False


class FleetState:
    def __init__(self, version: str, initial_adapters: Sequence[str], keeps_tensors: bool) -> None:
        self.keeps_tensors = keeps_tensors
        self.highest_version = 0
        # Oldest first, since a trajectory has the version of the last commit to its own policy.
        self.commits: list[BaseCommit | AdapterCommit] = []
        self.set_version(version)
        self.asleep: set[str] = set()
        self.is_paused = False
        # A route that has changed weights or adapters in a way that cannot be replayed.
        self.untracked_change: str | None = None
        # By tensor name, the bucket with its latest value. Ray frees a bucket that is not listed.
        self.weights: dict[str, Any] = {}
        self.staged: dict[str, Any] | None = None
        # The adapters that the engines were started with, and that have not been unloaded.
        self.initial_adapters = set(initial_adapters)

    def next_version(self, given: str | int | None) -> str:
        """The fleet numbers versions, since a restarted engine would count from zero."""
        if given is not None and type(given) not in (str, int):
            raise InvalidRequest(f"a version is text or a whole number, not {given!r}")
        return str(self.highest_version + 1 if given is None else given)

    def append(self, commit: BaseCommit | AdapterCommit) -> None:
        """Forgets adapters that were unloaded earlier, unless they deactivated others."""
        self.commits = [
            earlier
            for earlier in self.commits
            if isinstance(earlier, BaseCommit) or earlier.activates or not earlier.is_unloaded
        ]
        if self.keeps_tensors:
            self.commits.append(commit)
        self.record_version(commit.version)

    def record_version(self, version: str) -> None:
        self.version = version
        if version.isascii() and version.isdigit():
            self.highest_version = max(self.highest_version, int(version))

    def set_version(self, version: str) -> None:
        """Sets the base model's version, and so that of every policy."""
        self.commits = [commit for commit in self.commits if isinstance(commit, AdapterCommit)]
        self.append(BaseCommit(version))

    def take_loaded(self, name: str) -> AdapterCommit | None:
        for index, commit in enumerate(self.commits):
            if isinstance(commit, AdapterCommit) and commit.name == name and not commit.is_unloaded:
                del self.commits[index]
                return commit
        return None

    def stage(self, bucket: Any, names: Sequence[str]) -> None:
        if self.keeps_tensors and self.staged is not None:
            self.staged |= dict.fromkeys(names, bucket)

    def commit(self, version: str) -> None:
        self.weights |= self.staged or {}
        self.staged = None
        self.set_version(version)

    def put_adapter(self, adapter: Any, name: str, activate: bool, version: str) -> None:
        replaced = self.take_loaded(name)
        for commit in self.commits:
            if activate and isinstance(commit, AdapterCommit):
                commit.activates = False
        stays_active = replaced is not None and replaced.activates
        self.append(AdapterCommit(name, adapter, version, activate or stays_active))

    def unload_adapter(self, name: str, version: str) -> None:
        self.initial_adapters.discard(name)
        if loaded := self.take_loaded(name):
            self.append(AdapterCommit(name, loaded.adapter, version, loaded.activates, True))
        self.record_version(version)

    def catching_up(self) -> Iterator[WorkerCall]:
        yield "reset", sorted(self.initial_adapters), sorted(set(TAGS) - self.asleep)
        for commit in self.commits:
            if isinstance(commit, AdapterCommit):
                # An engine numbers an unload itself, one past the highest version so far.
                version = str(int(commit.version) - 1) if commit.is_unloaded else commit.version
                yield "put_adapter", commit.adapter, commit.name, commit.activates, version
                if commit.is_unloaded:
                    yield "unload_adapter", commit.name, commit.version
            elif self.weights:
                yield from stage_calls(self.weights)
                yield "commit", commit.version
            else:
                fields = {"new_version": commit.version, "abort_all_requests": False}
                yield "post", "/update_weight_version", fields
        if self.asleep:
            yield "sleep", sorted(self.asleep), 1
        yield "post", "/pause_generation" if self.is_paused else "/continue_generation", {}
        if self.staged is not None:
            yield from stage_calls(self.staged)


def stage_calls(weights: dict[str, Any]) -> Iterator[WorkerCall]:
    names = defaultdict(list)
    for name, bucket in weights.items():
        names[bucket].append(name)
    yield ("begin",)
    yield from (("stage", bucket, keys) for bucket, keys in names.items())


def tags_in(tags: Sequence[str] | str | None) -> set[str]:
    """As in the engine, no tags mean all of them."""
    listed = [tags] if isinstance(tags, str) else [] if tags is None else tags
    if not isinstance(listed, list | tuple | set) or any(tag not in TAGS for tag in listed):
        raise InvalidRequest(f"tags is a list of any of {list(TAGS)}, not {tags!r}", param="tags")
    return set(listed or TAGS)
