"""Has an engine score a trajectory under a trainer's current weights."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

from rollflow._operations import UNREAD_BY_REPLAY
from rollflow._results import Replay, Trajectory
from rollflow.errors import WrongState
from rollflow.torch._causes import mismatch
from rollflow.torch._history import checksums_of
from rollflow.torch._weights import Weights, checksum_of

# Loaded beside the adapters that rollouts use, and never active.
ADAPTER_NAME = "rollflow.policy"


class Replayer:
    def __init__(self, engine: Any, model: Any) -> None:
        self.engine = engine
        self.model = model
        # The full weights that were last sent, and the version that they became.
        self.synced: tuple[object, str] | None = None
        # A trainer that takes a step at a time asks for the same replay several times.
        self.last: tuple[object, Replay] | None = None
        self.last_masks: tuple[bytes, list[Any]] | None = None

    def grammar_masks(self, trajectory: Trajectory) -> list[Any]:
        key = identity(trajectory)
        if self.last_masks is None or self.last_masks[0] != key:
            self.last_masks = (key, self.engine.grammar_masks(trajectory))
        return self.last_masks[1]

    def replay(self, trajectory: Trajectory, now: Weights, origin: Weights | None) -> Replay:
        key = (now.base, now.checksums, identity(trajectory))
        if self.last is None or self.last[0] != key:
            self.last = (key, self.run(trajectory, now, origin))
        return self.last[1]

    def run(self, trajectory: Trajectory, now: Weights, origin: Weights | None) -> Replay:
        server = self.get("/server_info")
        has_merged = bool(origin and origin.acting and not trajectory.info["adapters"])
        sends_adapters = bool(server["enable_lora"]) and not has_merged
        has_new_base = bool(origin and origin.base != now.base)
        if sends_adapters and has_new_base and "completions" not in trajectory.info:
            raise mismatch(
                "stale weights",
                "weights outside the adapter have changed, and this engine takes only adapters. "
                "Freeze them, or sync merged weights to an engine without enable_lora",
            )
        with self.awake(server["sleeping_tags"]):
            if sends_adapters and (self.synced or has_new_base):
                self.sync_weights(now.base, merge_lora=False)
            elif not sends_adapters and (
                now != origin or self.engine.weight_version() != trajectory.weight_version
            ):
                self.sync_weights(now, merge_lora=True)
            lora = self.sync_adapters(now) if sends_adapters else []
            outputs = [] if "completions" in trajectory.info else ["means"]
            replay: Replay = self.engine.replay(trajectory, lora=lora, outputs=outputs)
        if lora and checksums_of(replay.info) != now.checksums:
            raise mismatch("stale weights", "another caller replaced the adapter before its replay")
        return replay

    def get(self, route: str) -> Any:
        """A fleet answers for each of its engines."""
        reply = self.engine.get(route)
        return next(filter(None, reply)) if isinstance(reply, list) else reply

    @contextlib.contextmanager
    def awake(self, sleeping_tags: list[str]) -> Iterator[None]:
        if sleeping_tags:
            self.engine.wake()
        try:
            yield
        finally:
            if sleeping_tags:
                self.engine.sleep(sleeping_tags)

    def sync_weights(self, contents: object, merge_lora: bool) -> None:
        if self.synced != (contents, self.engine.weight_version()):
            self.synced = (contents, self.engine.sync_weights(self.model, merge_lora=merge_lora))

    def sync_adapters(self, now: Weights) -> list[str]:
        """Returns the names under which the engine has them."""
        loaded = {
            checksum_of(entry): entry["name"] for entry in self.get("/v1/adapters")["adapters"]
        }
        names = []
        for index, (checksum, adapter) in enumerate(zip(now.checksums, now.adapters, strict=True)):
            names.append(loaded.get(checksum, f"{ADAPTER_NAME}.{index}"))
            if checksum not in loaded:
                tensors = {key: array.torch() for key, array in adapter.arrays.items()}
                keywords = {"peft_config": adapter.config, "activate": False}
                try:
                    self.engine.sync_lora(tensors, names[-1], **keywords)
                except WrongState as error:
                    why = f"Policy cannot load {names[-1]} beside the rollouts' adapter: {error}"
                    raise WrongState(why, error.status) from None
        return names


def identity(trajectory: Trajectory) -> bytes:
    """A hash of all that a replay reads."""
    info, arrays = trajectory._data
    digest = hashlib.sha256(json.dumps(info["request"]).encode())
    for name in sorted(arrays.keys() - UNREAD_BY_REPLAY):
        digest.update(arrays[name].bytes)
    return digest.digest()
