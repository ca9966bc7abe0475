"""Checks the parallel sizes of an external engine: rollflow, SGLang or vLLM."""

import contextlib
import json
from typing import Any

from rollflow._arguments import check_count, key_or_default
from rollflow._transport import Call, Transport
from rollflow.errors import InvalidRequest, Mismatch, RollflowError

# SGLang's flat keys, and what vLLM's `parallel_config` calls them.
VLLM_SIZE_NAMES = {
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dp_size": "data_parallel_size",
    "nnodes": "nnodes",
}


def check_sizes(
    url: str,
    *,
    tp_size: int = 1,
    pp_size: int = 1,
    dp_size: int = 1,
    nnodes: int = 1,
    node_rank: int = 0,
    api_key: str | None = None,
    timeout: float = 30,
) -> dict[str, int]:
    """Raises `Mismatch` unless the engine has these sizes, and returns those that it reports.

    With wrong sizes, a trainer's broadcast group would wait for ranks that never come. Only node 0
    has an API, so for another `node_rank` nothing is asked. The key defaults to `ROLLFLOW_API_KEY`.
    """
    expected = {"tp_size": tp_size, "pp_size": pp_size, "dp_size": dp_size, "nnodes": nnodes}
    for name, size in expected.items():
        check_count(name, size)
    if type(node_rank) is not int or not 0 <= node_rank < nnodes:
        raise InvalidRequest(f"node_rank must be from 0 to {nnodes - 1}", param="node_rank")
    if node_rank:
        return {}
    reported = sizes_in(server_info(url, api_key, timeout))
    if not reported:
        raise Mismatch(
            f"{url} reports no parallel sizes: its /server_info has neither flat keys, such as "
            "tp_size, nor any in vllm_config.parallel_config"
        )
    if wrong := {name: size for name, size in reported if size != expected[name]}:
        differences = (f"{name}={size!r}, not {expected[name]}" for name, size in wrong.items())
        raise Mismatch(f"{url} has {'; '.join(differences)}", param=next(iter(wrong)))
    return dict(reported)


def server_info(url: str, api_key: str | None, timeout: float) -> Any:
    transport = Transport(url, key_or_default(api_key), timeout)
    with contextlib.closing(transport.http):
        try:
            body = transport.exchange(Call("GET", "/server_info", query={"config_format": "json"}))
        except RollflowError as error:
            reason = f"the sizes of {url} cannot be read: {error}"
            if error.status == 404:
                reason += "; it must be node 0, and vLLM needs VLLM_SERVER_DEV_MODE=1"
            raise type(error)(reason, error.status) from None
    try:
        return json.loads(body)
    except ValueError:
        raise Mismatch(f"{url} answers /server_info with something other than JSON") from None


def sizes_in(info: Any) -> list[tuple[str, Any]]:
    def member(parent: Any, name: str) -> Any:
        return parent.get(name) if isinstance(parent, dict) else None

    nested = member(member(info, "vllm_config"), "parallel_config")
    found = [(name, member(info, name)) for name in VLLM_SIZE_NAMES]
    found += [(name, member(nested, vllm_name)) for name, vllm_name in VLLM_SIZE_NAMES.items()]
    return [(name, size) for name, size in found if size is not None]
