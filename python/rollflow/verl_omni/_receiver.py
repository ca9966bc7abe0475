"""Takes the buckets of verl's weight sender, and makes them one commit."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import zmq
from verl.workers.rollout.vllm_rollout.bucketed_weight_transfer import BucketedWeightReceiver

from rollflow import Client
from rollflow.errors import InvalidRequest, Timeout

Named = list[tuple[str, torch.Tensor]]


def receive(address: str, gpu: int | None, seconds: float, take: Callable[[Named], None]) -> None:
    """Returns after the last bucket. `gpu` is the sender's, or None for shared memory."""
    device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
    receiver = BucketedWeightReceiver(address, device, use_shm=gpu is None)
    on_device = contextlib.nullcontext() if gpu is None else torch.cuda.device(gpu)
    with zmq.Context() as context, on_device:
        # verl's own context has no deadline for a sender that has died.
        context.setsockopt(zmq.RCVTIMEO, int(1000 * seconds))
        context.setsockopt(zmq.LINGER, int(1000 * seconds))
        receiver.zmq_context = context
        try:
            receiver.receive_weights(on_bucket_received=take)
        except zmq.Again:
            raise Timeout(f"the trainer sent no weights for {seconds:g} s") from None


def sync(
    engine: Client,
    addresses: Sequence[str],
    use_shm: bool,
    seconds: float,
    peft_config: Mapping[str, Any] | None,
) -> None:
    """Each of a replica's ranks sends all tensors. The engine shards the first rank's itself."""
    adapter: Named = []
    errors: list[Exception] = []
    update = None

    def take(bucket: Named) -> None:
        nonlocal update
        if errors:
            return
        # The sender waits without a deadline, so an error is kept until it has sent everything.
        try:
            bucket = [(name, tensor.to("cpu", copy=True)) for name, tensor in bucket]
            if peft_config:
                adapter.extend(bucket)
            elif bucket:
                update = update or stack.enter_context(engine.begin_update())
                update.add(bucket)
        except Exception as error:
            errors.append(error)

    with contextlib.ExitStack() as stack:
        with ThreadPoolExecutor(len(addresses)) as pool:
            takers = [take] + [lambda _: None] * (len(addresses) - 1)
            ranks = [
                pool.submit(receive, address, None if use_shm else rank, seconds, takers[rank])
                for rank, address in enumerate(addresses)
            ]
        for rank in ranks:
            rank.result()
        if errors:
            raise errors[0]
        if adapter:
            engine.sync_lora(adapter, peft_config=peft_config)
        elif update:
            update.commit()
        else:
            raise InvalidRequest("the trainer's sync has no tensors")
