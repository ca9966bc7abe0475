"""Starts a server on the GPUs of a replica's workers."""

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from rollflow.errors import InvalidRequest
from rollflow.verl_omni._options import refusal
from rollflow.verl_omni._server import Server


class Replica(RolloutReplica):  # type: ignore[misc]
    async def launch_servers(self) -> None:
        if self.is_reward_model or self.is_teacher_model:
            raise InvalidRequest("rollflow serves the policy, and not a reward or teacher model")

        # A local function is sent by value, so a worker need not import this module.
        def place_of(_: Any) -> tuple[str, list[str]]:
            context = ray.get_runtime_context()
            return context.get_node_id(), context.get_accelerator_ids()["GPU"][:1]

        places = await asyncio.gather(*(w.__ray_call__.remote(place_of) for w in self.workers))
        nodes = {node for node, _ in places}
        if len(nodes) != 1:
            name = "rollout.tensor_model_parallel_size"
            raise refusal(name, self.world_size, "a replica must be on one node")
        variables = {
            "CUDA_VISIBLE_DEVICES": ",".join(gpu for _, gpus in places for gpu in gpus),
            # The GPUs are the workers', so Ray would hide them from an actor that asks for none.
            "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",
        }
        # The trainer's workers look their server up by this name.
        name = f"rollflow_server_{self.replica_rank}_0"
        may_sleep = self.config.free_cache_engine and self.rollout_mode != RolloutMode.STANDALONE
        actor = ray.remote(Server).options(
            name=name,
            scheduling_strategy=NodeAffinitySchedulingStrategy(nodes.pop(), soft=False),
            runtime_env={"env_vars": variables},
            max_concurrency=self.max_concurrency,
        )
        server: Any = actor.remote(self.config, self.model_config, self.replica_rank, may_sleep)
        await server.launch.remote()
        self.servers = [server]
        self._server_handle = server
        # The engine is private to its node. verl needs only a unique key for its load balancer.
        self._server_address = name
