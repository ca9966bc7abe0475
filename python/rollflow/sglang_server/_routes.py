"""The routes that the front answers itself, in SGLang's shapes."""

import asyncio
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from rollflow import Client, _payloads
from rollflow._asgi import BodyBudget, json_response
from rollflow._message import Array
from rollflow._payloads import NamedTensors
from rollflow.distributed import MAX_GROUPS, Receiver
from rollflow.errors import Busy, InvalidRequest, RollflowError
from rollflow.sglang_server._fields import COMMON, UPDATE, Fields, done, error_response
from rollflow.sglang_server._lora_merge import layers_in
from rollflow.sglang_server._proxy import Proxy
from rollflow.sglang_server._staging import Staging

Reply = dict[str, Any]
JSON_BYTES = 16 << 20
# A trainer's pipeline stages all join at once, and each waits for the others' engines.
MAX_CALLS = MAX_GROUPS
TENSORS, ADAPTER = "/update_weights_from_tensor", "/load_lora_adapter_from_tensors"
BROADCAST = "/update_weights_from_distributed"
SERVER_INFO = ("/server_info", "/get_server_info")
# slime holds a server's options against its own, as SGLang spells them.
DTYPES = {"f16": "float16", "bf16": "bfloat16", "f32": "float32"}


class Routes:
    def __init__(self, engine: Client, proxy: Proxy) -> None:
        self.engine = engine
        self.proxy = proxy
        self.limits = engine._server_info
        gpu = self.limits["device"] if self.limits["device"].startswith("cuda") else None
        self.receiver = Receiver(engine, self.limits["weight_update_timeout"], device=gpu)
        self.staging = Staging(engine, self.receiver)
        self.bodies = BodyBudget(self.limits["max_body_bytes"], self.limits["client_timeout"])
        self.calls = 0
        self.working: set[Future[Any]] = set()
        self.table: dict[str, Callable[[Fields], Any]] = {
            "/init_weights_update_group": self.join_group,
            "/destroy_weights_update_group": self.leave_group,
            BROADCAST: self.take_broadcast,
            TENSORS: self.take_payload,
            ADAPTER: self.take_adapter,
            "/pause_generation": self.staging.pause,
            "/continue_generation": lambda _: self.staging.resume(),
            "/begin_weight_update": self.begin,
            "/end_weight_update": self.end,
            "/abort_weight_update": self.abort,
        }

    async def handle(self, request: Request) -> Response:
        path = request.scope["path"]
        route = self.table.get(path) if request.method == "POST" else None
        content_type = request.headers.get("content-type", "").partition(";")[0].strip().lower()
        # The engine reads tensor messages itself.
        if path == TENSORS and content_type != "application/json":
            route = None
        try:
            if request.method == "GET" and path in SERVER_INFO:
                info = await self.proxy.get(request, path)
                return json_response(info | {"dtype": DTYPES.get(info["dtype"], "auto")})
            return await (self.answer(route, request) if route else self.proxy.forward(request))
        except RollflowError as error:
            return error_response(error)

    async def answer(self, route: Callable[[Fields], Any], request: Request) -> Response:
        await self.proxy.authorize(request)
        if max(self.calls, len(self.working)) >= MAX_CALLS:
            raise Busy(f"{MAX_CALLS} control calls are under way already")
        path = request.scope["path"]
        max_bytes = self.bodies.max_bytes
        if path not in (TENSORS, ADAPTER):
            max_bytes = min(max_bytes, JSON_BYTES)
        self.calls += 1
        try:
            async with self.bodies.read(request, max_bytes) as body:
                fields = Fields(body)
                if path == TENSORS and "serialized_named_tensors" not in fields:
                    return await self.proxy.forward(request, bytes(body))
                return json_response(await self.on_a_thread(route, fields))
        except (RollflowError, asyncio.CancelledError) as error:
            if path in (TENSORS, BROADCAST):
                await self.on_a_thread(self.staging.fail, str(error) or "its sender hung up")
            raise
        finally:
            self.calls -= 1

    async def on_a_thread(self, work: Callable[[Any], Any], argument: Any) -> Any:
        """It goes ahead if the caller hangs up. A pool's threads would hold up the front's exit."""
        outcome: Future[Any] = Future()

        def run() -> None:
            try:
                outcome.set_result(work(argument))
            except Exception as error:
                outcome.set_exception(error)
            self.working.remove(outcome)

        outcome.set_running_or_notify_cancel()
        self.working.add(outcome)
        threading.Thread(target=run, daemon=True).start()
        return await asyncio.wrap_future(outcome)

    def join_group(self, fields: Fields) -> Reply:
        address = ("master_address", "master_port", "rank_offset", "world_size")
        fields.check_names(address, {"group_name", "backend"})
        self.staging.leave(group := fields.group())
        host, port, rank, size = (fields[name] for name in address)
        backend = fields.get("backend", "nccl")
        self.receiver.init_weights_update_group(host, port, rank, size, group, backend)
        return done(f"joined {group}")

    def leave_group(self, fields: Fields) -> Reply:
        fields.check_names((), {"group_name"})
        self.staging.leave(group := fields.group())
        self.receiver.destroy_weights_update_group(group)
        return done(f"left {group}")

    def take_broadcast(self, fields: Fields) -> Reply:
        layout, group = ("names", "dtypes", "shapes"), fields.group()
        names, dtypes, shapes = (fields.get(name, ()) for name in layout)
        # First, so that a refusal does not leave the trainer waiting in its broadcast.
        tensors = self.receiver.receive(names, dtypes, shapes, group, fields.get("load_format"))
        fields.check_names(layout, {"group_name"} | UPDATE)
        return self.stage(tensors, fields, group)

    def take_payload(self, fields: Fields) -> Reply:
        key = "serialized_named_tensors"
        fields.check_names((key,), {"payload_gpu_uuids"} | UPDATE)
        return self.stage(self.tensors_in(fields[key], fields), fields)

    def stage(self, tensors: NamedTensors, fields: Fields, group: str | None = None) -> Reply:
        tensors = fields.in_target_module(tensors)
        commit = fields.commit_options()
        if fields.is_lora_merge():
            alpha = fields.typed("lora_alpha", int, float)
            layers = layers_in(tensors, alpha, fields.typed("lora_rank", int))
            version = self.staging.add_layers(layers, commit, group)
        else:
            version = self.staging.add(tensors, commit, group)
        if version is None:
            return done("staged until the pause or the update ends")
        return done("committed", weight_version=version)

    def take_adapter(self, fields: Fields) -> Reply:
        key = "serialized_tensors" if "serialized_tensors" in fields else "serialized_named_tensors"
        fields.check_names(("lora_name", "config_dict", key), {"load_format", "expected_checksums"})
        name, config = fields.typed("lora_name", str), fields.typed("config_dict", dict)
        tensors = self.tensors_in(fields[key], fields)
        if (expected := fields.typed("expected_checksums", dict)) is not None:
            found = {key: hashlib.sha256(Array.of(item).bytes).hexdigest() for key, item in tensors}
            if wrong := [key for key in found | expected if found.get(key) != expected.get(key)]:
                raise InvalidRequest(f"{wrong[0]} does not have its expected checksum")
        self.engine.sync_lora(tensors, name, peft_config=config, activate=False)
        loaded = self.engine.get("/v1/list_loras")["loaded_adapters"]
        paths = {entry["nickname"]: entry["path"] for entry in loaded}
        return {"success": True, "error_message": "", "loaded_adapters": paths}

    def tensors_in(self, payloads: Any, fields: Fields) -> NamedTensors:
        payloads = payloads if isinstance(payloads, list) else [payloads]
        if (gpu_uuids := fields.typed("payload_gpu_uuids", list)) is not None:
            payload = _payloads.payload_on_visible_gpu(payloads, gpu_uuids)
        else:
            payload = _payloads.first_payload(payloads, self.limits)
        max_bytes = self.bodies.max_bytes
        return _payloads.read_named_tensors(payload, fields.get("load_format"), max_bytes=max_bytes)

    def begin(self, fields: Fields) -> Reply:
        fields.check_names((), COMMON)
        self.staging.begin(fields.commit_options())
        return done("an update is open")

    def end(self, fields: Fields) -> Reply:
        fields.check_names((), COMMON)
        return done("committed", weight_version=self.staging.end(fields.commit_options()))

    def abort(self, _: Fields) -> Reply:
        self.staging.abort()
        return done("no update is open")
