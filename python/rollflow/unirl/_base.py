"""The lifecycle and the weight receivers, which both engines share."""

from collections.abc import Mapping, Sequence
from typing import Any

from unirl.distributed.group.dispatch import Dispatch, distributed
from unirl.rollout.engine.base import BaseRolloutEngine

from rollflow import Engine
from rollflow._payloads import first_payload, read_named_tensors
from rollflow.distributed import Receiver
from rollflow.errors import RollflowError
from rollflow.unirl import _inputs, _sync


class ServedEngine(BaseRolloutEngine):  # type: ignore[misc]
    """A private server, as `client`. A composed engine has used `track_prefix` to choose it."""

    def __init__(self, options: dict[str, Any], device: Any) -> None:
        super().__init__()
        options = {"device": None if device is None else str(device), **options}
        self.client = Engine(**options)
        self._buckets = _sync.Buckets(self.client)
        self._receiver = Receiver(self.client)
        self._groups: set[str] = set()

    def shutdown(self) -> None:
        self.client.close()
        while self._groups:
            self._receiver.destroy_weights_update_group(self._groups.pop())

    def health_check(self) -> bool:
        try:
            self.client.get("/health")
        except RollflowError:
            return False
        return True

    @distributed(dispatch_mode=Dispatch.BROADCAST)  # type: ignore[untyped-decorator]
    def sleep(self, tags: Sequence[str] | None = None) -> None:
        self.client.sleep(tags)

    @distributed(dispatch_mode=Dispatch.BROADCAST)  # type: ignore[untyped-decorator]
    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self.client.wake(tags)

    def onload_weights(self, *, track_prefix: str = "") -> None:
        self.client.wake(["weights"])

    @property
    def is_offloaded(self) -> bool:
        return self.client.is_sleeping()

    def set_lora_from_tensors(
        self, adapter_name: str, lora_tensors: Mapping[str, Any], *, peft_config: Any = None
    ) -> None:
        tensors = _sync.renamed(lora_tensors.items())
        self.client.sync_lora(tensors, adapter_name, peft_config=peft_config)

    # For senders in another process, whose tensors have been copied by the time they are here.
    set_lora_from_tensors_copy = set_lora_from_tensors

    def update_weights_from_tensor(
        self,
        *,
        serialized_named_tensors: Sequence[str | bytes],
        target_modules: Sequence[str] | None = None,
        load_format: str | None = None,
        flush_cache: bool = True,
        track_prefix: str = "",
    ) -> None:
        def receive() -> _sync.Named:
            check_targets(target_modules)
            payload = first_payload(serialized_named_tensors, self.client._server_info)
            return read_named_tensors(payload, load_format)

        self._buckets.add(receive, is_last=flush_cache)

    def init_weights_update_group(
        self,
        *,
        master_address: str,
        master_port: int,
        rank_offset: int,
        world_size: int,
        group_name: str,
        backend: str = "nccl",
        track_prefix: str = "",
    ) -> None:
        self._receiver.init_weights_update_group(
            master_address, master_port, rank_offset, world_size, group_name, backend
        )
        self._groups.add(group_name)

    def update_weights_from_distributed(
        self,
        *,
        names: Sequence[str],
        dtypes: Sequence[str],
        shapes: Sequence[Sequence[int]],
        group_name: str,
        target_modules: Sequence[str] | None = None,
        flush_cache: bool = True,
        track_prefix: str = "",
    ) -> None:
        def receive() -> _sync.Named:
            # First, so that a refusal does not leave the trainer waiting in its broadcast.
            tensors = self._receiver.receive(names, dtypes, shapes, group_name)
            check_targets(target_modules)
            return tensors

        self._buckets.add(receive, is_last=flush_cache)

    def destroy_weights_update_group(self, *, group_name: str, track_prefix: str = "") -> None:
        self._receiver.destroy_weights_update_group(group_name)

    def update_weights_from_ipc(self, **_: Any) -> None:
        raise NotImplementedError(
            "rollflow has no receiver for IPCWeightSync; use TensorWeightSync or NCCLWeightSync"
        )


def check_targets(target_modules: Sequence[str] | None) -> None:
    """A tensor's name says which component it is for, and with none it is the denoiser's."""
    _inputs.check_supported(target_modules or (), ("transformer",), "target_modules")
