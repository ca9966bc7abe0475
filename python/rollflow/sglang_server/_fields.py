"""Reading SGLang's requests, and writing its replies."""

from collections.abc import Collection
from typing import Any

from starlette.responses import Response

from rollflow._arguments import DEFAULT_GROUP
from rollflow._asgi import error_body, json_response, parse_json, status_of
from rollflow._payloads import NamedTensors
from rollflow.errors import InvalidRequest, RollflowError
from rollflow.sglang_server._staging import CommitOptions

COMMON = {"weight_version", "abort_all_requests"}
UPDATE = COMMON | {"load_format", "target_modules", "weight_update_mode", "lora_alpha", "lora_rank"}
# A commit always clears what it outdates, and the others tune SGLang's loader.
IGNORED_FIELDS = {"flush_cache", "torch_empty_cache", "is_async", "pinned", "rid"}


class Fields(dict[str, Any]):
    """A request's JSON object. A null field counts as left out."""

    def __init__(self, body: bytearray) -> None:
        if not isinstance(given := parse_json(body), dict):
            raise InvalidRequest("the body must be a JSON object")
        super().__init__({name: value for name, value in given.items() if value is not None})

    def check_names(self, required: Collection[str], optional: set[str]) -> None:
        for name in required:
            if name not in self:
                raise InvalidRequest(f"{name} is missing", param=name)
        for name in self.keys() - optional - IGNORED_FIELDS - set(required):
            raise InvalidRequest(f"{name:.100} is not a field of this route", param=name[:100])

    def typed(self, name: str, *kinds: type) -> Any:
        if name in self and type(self[name]) not in kinds:
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise InvalidRequest(f"{name} must be of type {wanted}", param=name)
        return self.get(name)

    def group(self) -> str:
        return self.typed("group_name", str) or DEFAULT_GROUP

    def commit_options(self) -> CommitOptions:
        return {
            "weight_version": self.typed("weight_version", str, int),
            "abort_all_requests": self.typed("abort_all_requests", bool),
        }

    def in_target_module(self, tensors: NamedTensors) -> NamedTensors:
        """With one of `target_modules`, a name may leave its component out."""
        match self.typed("target_modules", list):
            case [str(module)]:
                prefix = f"{module}."
                return [(prefix + name.removeprefix(prefix), tensor) for name, tensor in tensors]
        return tensors

    def is_lora_merge(self) -> bool:
        name = "weight_update_mode"
        if self.get(name) not in (None, "lora_merge"):
            raise InvalidRequest(f"{name} is lora_merge or null", param=name)
        return name in self


def done(message: str, **more: Any) -> dict[str, Any]:
    return {"success": True, "message": message, **more}


def error_response(error: RollflowError) -> Response:
    """SGLang's clients read `success` and a message, and take a 404 for a missing route."""
    status = 400 if status_of(error) == 404 else status_of(error)
    body = {"success": False, "message": str(error), "error_message": str(error)}
    return json_response(body | error_body(status, str(error), error.param), status)
