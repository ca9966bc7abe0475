"""The Ray actor that owns one engine, or is attached to it."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from concurrent import futures
from typing import TYPE_CHECKING, Any

from rollflow import _adapters, _operations, _weights
from rollflow._adapters import Adapter
from rollflow._client import Client, connect
from rollflow._engine import Engine
from rollflow._external import VLLM_SIZE_NAMES, check_sizes
from rollflow._format import TrajectoryData
from rollflow._message import Array
from rollflow._transport import Call, call_json
from rollflow._weights import BUCKET_BYTES, Sender
from rollflow.errors import Mismatch, RollflowError, Unavailable, WrongState

if TYPE_CHECKING:
    from rollflow.distributed import Receiver

HEALTH_SECONDS = 30
WATCH_SECONDS = 5
# One for a call, and the rest for aborts and for calls that were abandoned.
WORKER_THREADS = 4
Bucket = Mapping[str, Array]


class Worker:
    def __init__(self) -> None:
        self.client: Client
        self.sender: Sender | None = None
        self.receiver: Receiver | None = None
        self.received: Bucket = {}
        self.threads = futures.ThreadPoolExecutor(WORKER_THREADS)

    def call(self, method: str, /, *arguments: Any) -> Any:
        """Errors are returned, since Ray would wrap them. `Unavailable` means a lost engine."""
        try:
            if method == "start":
                return self.start(*arguments)
            running = self.threads.submit(getattr(self, method), *arguments)
            while not futures.wait([running], WATCH_SECONDS).done:
                if not self.is_healthy() and not running.done():
                    return Unavailable("it has stopped answering /health")
            return running.result()
        except RollflowError as error:
            if method == "start" or self.is_healthy():
                return error
            return Unavailable(f"it has stopped: {error}")

    def is_healthy(self) -> bool:
        try:
            self.client._transport.run(call_json("GET", "/health", timeout=HEALTH_SECONDS))
        except RollflowError:
            return False
        return True

    def start(
        self, options: dict[str, Any], url: str | None, ranks: int, gpus: str | None
    ) -> dict[str, Any]:
        if gpus:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpus
        self.client = attach(url, dict(options)) if url else Engine(**options)
        if self.client._num_ranks != ranks:
            raise Mismatch(
                f"{self.client.url} has {self.client._num_ranks} ranks, "
                f"and its keywords make {ranks}; give its parallel sizes as keywords"
            )
        return {
            "pid": getattr(self.client, "pid", None),
            "is_llm": self.client._session.is_llm,
            "has_alpha": self.client._session.has_alpha,
            "model": self.client._server_info["model_path"],
            "version": self.client.weight_version(),
            "adapters": self.adapters(),
        }

    def stop(self) -> None:
        with contextlib.suppress(AttributeError):
            self.client.close()

    def get(self, route: str) -> Any:
        return self.client.get(route)

    def post(self, route: str, fields: Mapping[str, Any]) -> Any:
        return self.client.post(route, **fields)

    def rollout(self, fields: Mapping[str, Any], arrays: Bucket) -> TrajectoryData:
        return self.client._transport.run(_operations.send_request(fields, arrays))

    def exchange(self, route: str, body: bytes, query: Mapping[str, str]) -> bytearray:
        return self.client._transport.exchange(Call("POST", route, [memoryview(body)], query))

    def sleep(self, tags: Sequence[str], level: int) -> None:
        self.client.sleep(tags, level=level)

    def wake(self, tags: Sequence[str]) -> None:
        self.client.wake(tags)

    def adapters(self) -> list[str]:
        return [entry["nickname"] for entry in self.client.get("/v1/list_loras")["loaded_adapters"]]

    def put_adapter(self, adapter: Adapter, name: str, activate: bool, version: str) -> None:
        fields = {"weight_version": version, "activate": activate}
        steps = _adapters.put(adapter, name, self.client._session.is_llm, **fields)
        self.client._transport.run(steps)

    def unload_adapter(self, name: str, _version: str) -> None:
        """The engine counts on by itself. Setting the version would move every policy's."""
        self.client.unload_lora(name)

    def reset(self, kept_adapters: Sequence[str], awake: Sequence[str]) -> None:
        """For an attached engine, which may have lived on while it was out of the fleet."""
        self.client.post("/abort_weight_update")
        if awake:
            self.client.wake(awake)
        for name in self.adapters():
            if name not in kept_adapters:
                self.client.unload_lora(name)

    def begin(self) -> None:
        sender = Sender(self.client._session, None, BUCKET_BYTES)
        self.client._transport.run(sender.begin())
        self.sender = sender

    def stage(self, bucket: Bucket, names: Sequence[str] | None = None) -> None:
        assert self.sender
        self.sender.check_open()
        if arrays := {name: bucket[name] for name in (bucket if names is None else names)}:
            self.client._transport.run(self.sender.send(arrays))

    def commit(self, version: str) -> None:
        assert self.sender
        self.client._transport.run(self.sender.commit(version))

    def abort(self) -> None:
        self.received = {}
        if self.sender:
            self.client._transport.run(self.sender.abort())

    def join(self, *place: Any) -> None:
        from rollflow.distributed import Receiver

        seconds = self.client._server_info["weight_update_timeout"]
        self.receiver = self.receiver or Receiver(self.client, seconds)
        self.receiver.init_weights_update_group(*place)

    def leave(self, group_name: str) -> None:
        if self.receiver:
            self.receiver.destroy_weights_update_group(group_name)

    def receive(self, *layout: Any) -> None:
        if not self.receiver:
            raise WrongState("it is in no group; call init_weights_update_group first")
        tensors = self.receiver.receive(*layout)
        buckets = _weights.buckets(tensors, self.client._session.is_llm, BUCKET_BYTES)
        self.received = {name: array for arrays in buckets for name, array in arrays.items()}
        self.stage(self.received)

    def hand_over(self, is_wanted: bool) -> Bucket | None:
        received, self.received = self.received, {}
        return received if is_wanted else None


def attach(url: str, options: dict[str, Any]) -> Client:
    """Of the options, only the parallel sizes are checked."""
    key = options.get("api_key")
    client = connect(url, api_key=key, timeout=options["timeout"], wait=options["start_timeout"])
    sizes = {name: options[name] for name in VLLM_SIZE_NAMES if name in options}
    if "num_gpus" in options:
        sizes.setdefault("tp_size", client._server_info["tp_size"])
    check_sizes(url, api_key=key, **sizes)
    return client
