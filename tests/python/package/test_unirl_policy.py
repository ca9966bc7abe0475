"""rollflow's algorithms in UniRL's own train stack, on its FSDP backend in bf16."""

import contextlib
import pickle
import time

import pytest
import torch
import torch.distributed as dist
import unirl_support as support
from hydra.utils import get_class
from unirl.distributed.weight_sync.full.nccl import NCCLWeightSync
from unirl.distributed.weight_sync.lora.local import LocalLoraWeightSync
from unirl.train.stack import TrainStack
from unirl_support import rows_of, twins

from rollflow.errors import InvalidRequest, Mismatch

EVERY_FAMILY = twins(*support.FAMILIES)
EACH_KIND = twins("sd3.5-medium", "qwen3")
IMAGES = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))

pytestmark = pytest.mark.filterwarnings("ignore:DTensor random operators")


@pytest.fixture(autouse=True)
def one_rank(monkeypatch):
    # UniRL's senders move every tensor to a GPU.
    monkeypatch.setattr(torch.Tensor, "cuda", lambda tensor: tensor)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.manual_seed(0)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


class Run:
    """The parts of a recipe, put together as UniRL's trainers do it."""

    def __init__(self, twin, precision="bf16", **backend_fields):
        self.twin = twin
        self.is_llm = twin.name == "qwen3"
        self.pipeline = support.trainer(twin, model_precision=precision)
        self.backend = support.backend(self.pipeline, param_dtype=precision, **backend_fields)
        small = {"height": 32, "width": 32, "num_inference_steps": 4, "sde_indices": [0, 2]}
        self.params = support.diffusion_params(trajectory_precision="bf16", **small)
        if self.is_llm:
            self.params = support.language_params(seed=0, max_new_tokens=12)

    def engine(self, enable_lora=True):
        options = {"engine_kwargs": {"enable_lora": enable_lora}}
        if self.is_llm:
            return support.language_engine(self.twin, **options)
        return support.diffusion_engine(self.twin, model_precision="bf16", **options)

    @torch.no_grad()
    def nudge(self):
        for name, weight in self.backend.model.named_parameters():
            if ".lora_B." in name:
                weight.to_local().normal_(std=0.05)

    def sync(self, engine):
        sender = LocalLoraWeightSync(
            backend=self.backend, rollout=engine, param_prefix="transformer."
        )
        sender.sync()

    def sync_merged(self, engine):
        sender = NCCLWeightSync(backend=self.backend, lora_merged=True)
        engine.client.sync_weights(
            [pair for bucket, _ in sender._iter_buckets() for pair in bucket]
        )

    def rollout(self, engine):
        """The rows, as they are after being gathered from two workers, shuffled and sent."""
        shape = None
        if not self.is_llm:
            shape = self.pipeline.latent_shape(model_config=None, sampling_spec=self.params)
        has_images = "i2v" in self.twin.name or "edit" in self.twin.name
        asked = support.request(self.params, IMAGES if has_images else None, shape)
        shards = [pickle.loads(pickle.dumps(engine.generate(shard))) for shard in asked.chunk(2)]
        rows = rows_of(type(asked).concat(shards)).select(torch.tensor([2, 0, 3, 1]))
        rows.advantages = torch.tensor([1.0, -1.0, -0.5, 0.5])
        return rows

    def algorithm(self, name=None, **fields):
        name = name or ("GRPO" if self.is_llm else "FlowGRPO")
        target = name if "." in name else f"rollflow.unirl.{name}"
        if self.is_llm:
            fields = {"sampling_temperature": self.params.temperature} | fields
        else:
            fields = {"params": self.params, "backend": self.backend} | fields
        kind = support.conditions_class(self.twin)
        return get_class(target)(pipeline=self.pipeline, conditions_cls=kind, **fields)

    def train(self, algorithm, rows, updates=1, micro_batch_size=1):
        """Returns each update's metrics."""
        stack = TrainStack(
            fsdp_backend=self.backend,
            algorithm=algorithm,
            micro_batch_size=micro_batch_size,
            num_updates_per_batch=updates,
            max_grad_norm=1.0,
        )
        result = stack.train_track(rows, training_progress=0.0)
        assert result.optimizer_updates == updates and result.grad_norm > 0
        return result.per_update or [result.metrics]

    @property
    def stage(self):
        return self.pipeline.ar if self.is_llm else self.pipeline.diffusion

    @torch.no_grad()
    def replay(self, stage, rows):
        conditions = support.conditions_class(self.twin).from_dict(rows.conditions)
        if self.is_llm:
            scored = stage.replay(conditions, segment=rows.segment, temperature=0.8)
        else:
            scored = stage.replay(conditions, segment=rows.segment, params=self.params).log_probs
        # FSDP keeps the root's weights gathered until a backward pass, and none follows.
        self.backend.model.reshard()
        return scored

    @contextlib.contextmanager
    def unrounded(self):
        """Puts the timestep back after FSDP has cast it."""
        given, positional = {}, []

        def keep(module, arguments, keywords):
            given.update({key: keywords[key] for key in keywords.keys() & {"timestep"}})
            positional[:] = arguments

        def put_back(module, arguments, keywords):
            if self.twin.name == "z-image":
                # By way of the engine's timestep, whose last bit moves bf16's rounding.
                reversed_time = (1000 - 1000 * (1 - positional[1])) / 1000
                arguments = (arguments[0], reversed_time, *arguments[2:])
            return arguments, keywords | given

        register = self.backend.model.register_forward_pre_hook
        with register(keep, with_kwargs=True, prepend=True), register(put_back, with_kwargs=True):
            yield

    def unrounded_replay(self, rows):
        with self.unrounded():
            return self.replay(self.stage, rows)


def old_log_probs(rows):
    segment = rows.segment
    return segment.sde_logp if segment.log_probs is None else segment.log_probs


def is_exact(metrics):
    return metrics["ratio_min"] == metrics["ratio_max"] == 1 and not metrics.get("clip_fraction")


@EVERY_FAMILY
def test_the_ratio_is_1_before_the_first_update_and_follows_the_trainer_after_it(twin):
    run = Run(twin, master_dtype="fp32", activation_checkpointing=True)
    algorithm = run.algorithm(old_logp_source="rollout")
    run.nudge()
    with run.engine() as engine:
        run.sync(engine)
        rows = run.rollout(engine)

    alone = run.replay(run.stage, rows)
    clipped = ((alone - old_log_probs(rows)).abs() > 1e-4).float().mean()
    before = run.unrounded_replay(rows)
    first, second = run.train(algorithm, rows, updates=2)
    print(f"{twin.name}: UniRL alone clips {clipped:.0%}; error {first['engine_error']:.1e}")
    assert not torch.equal(alone, old_log_probs(rows))
    assert is_exact(first) and not is_exact(second)

    change = run.unrounded_replay(rows) - before
    assert change.abs().max() > 1e-5
    found = run.replay(algorithm.stage, rows)
    torch.testing.assert_close(found, old_log_probs(rows) + change, atol=2e-6, rtol=0)


@EACH_KIND
@pytest.mark.parametrize("sync", ["lora", "merged", "full"])
def test_every_round_starts_at_1(twin, sync):
    """The first rollout comes before any sync."""
    run = Run(twin, lora=sync != "full", reshard_after_forward=False)
    algorithm = run.algorithm()
    updates = 1 if sync == "full" else 2
    with run.engine(enable_lora=sync == "lora") as engine:
        for _ in range(3):
            rows = run.rollout(engine)
            engine.sleep()
            assert is_exact(run.train(algorithm, rows, updates, micro_batch_size=2)[0])
            engine.wake_up()
            (run.sync if sync == "lora" else run.sync_merged)(engine)


@EACH_KIND
def test_the_gradient_is_closer_to_an_f32_trainers(twin):
    run = Run(twin)
    with run.engine() as engine:
        rows = run.rollout(engine)
    wide = Run(twin, "fp32")
    weights = run.backend.model.state_dict()
    wide.backend.model.load_state_dict({key: value.float() for key, value in weights.items()})
    theirs = "unirl.algorithms." + ("grpo.GRPO" if run.is_llm else "flowgrpo.FlowGRPO")

    def gradient(run, name, dtype=torch.bfloat16):
        def cast(value):
            is_float = torch.is_tensor(value) and value.is_floating_point()
            return value.to(dtype) if is_float else value

        run.backend.zero_grad()
        run.algorithm(name, clip_range=10.0).compute_loss_and_backward(
            conditions={key: value.map(cast) for key, value in rows.conditions.items()},
            segment=rows.segment,
            advantages=rows.advantages,
            training_progress=0.0,
            loss_scale=1.0,
        )
        trained = (weight for weight in run.backend.model.parameters() if weight.requires_grad)
        return torch.cat([weight.grad.to_local().flatten().float() for weight in trained])

    wanted = gradient(wide, theirs, torch.float32)
    ours, alone = ((gradient(run, name) - wanted).norm() / wanted.norm() for name in (None, theirs))
    print(f"{twin.name}: the gradient is off by {ours:.1%}, and with UniRL alone by {alone:.1%}")
    assert ours < 0.1 and ours <= 1.1 * alone


@twins("qwen3")
def test_the_other_language_losses(twin):
    run = Run(twin)
    with run.engine() as engine:
        # Siblings end at different lengths once a token of one of them is a stop.
        run.params.stop_token_id = int(run.rollout(engine).segment.tokens[3])
        for name in ("GSPO", "DPPO", "DRPO", "CPPO"):
            run.sync(engine)
            rows = run.rollout(engine)
            assert name != "GSPO" or len(set(rows.segment.lengths.tolist())) > 1
            (metrics,) = run.train(run.algorithm(name), rows, micro_batch_size=2)
            assert metrics["rollout_replay_logp_absdiff_max"] == 0 and metrics["ratio_mean"] == 1


@pytest.mark.parametrize("name", ["FlowGRPO", "FlowDPPO"])
def test_the_kl_term_is_0_until_the_adapter_moves_and_then_unirls(twin, name):
    run = Run(twin, learning_rate=0.02)
    with run.engine() as engine:
        rows = run.rollout(engine)
        first, second = run.train(run.algorithm(name, beta=0.1), rows, 2)
        assert is_exact(first) and first["kl_ref_mean"] == 0 < second["kl_ref_mean"]
        assert first.get("kl_new_old_max", 0) == 0
        run.sync(engine)
        rows = run.rollout(engine)

    def kl(name):
        arguments = {"conditions": rows.conditions, "segment": rows.segment}
        algorithm = run.algorithm(name, beta=0.1)
        algorithm.prepare_segment(**arguments)
        return algorithm.compute_loss_and_backward(
            advantages=rows.advantages, training_progress=0.0, loss_scale=1.0, **arguments
        ).metrics["kl_ref_mean"]

    with run.unrounded():
        theirs = kl(f"unirl.algorithms.{name.lower()}.{name}")
    assert kl(name) == pytest.approx(theirs, rel=1e-4)


def test_batched_steps_and_a_replayed_anchor(twin):
    run = Run(twin)
    run.stage.batch_replay_steps = True
    with run.engine() as engine:
        for source in ("rollout", "replay"):
            run.sync(engine)
            first, _ = run.train(run.algorithm(old_logp_source=source), run.rollout(engine), 2)
            assert is_exact(first)


def test_a_lagging_adapter_is_corrected_and_two_policies_are_refused(twin):
    run = Run(twin)
    algorithm = run.algorithm()
    with run.engine() as engine:
        run.sync(engine)
        old = run.rollout(engine)
        before = run.unrounded_replay(old)
        run.train(algorithm, old)
        change = run.unrounded_replay(old) - before
        found = run.replay(algorithm.stage, old)
        torch.testing.assert_close(found, old_log_probs(old) + change, atol=2e-6, rtol=0)
        assert not is_exact(run.train(algorithm, run.rollout(engine))[0])
        run.sync(engine)
        with pytest.raises(Mismatch, match="2 policies"):
            run.train(algorithm, old.concat_with(run.rollout(engine)))
    with pytest.raises(Mismatch, match="never seen"):
        run.train(run.algorithm(), old)


def test_full_weights_that_cannot_be_told_apart_are_refused(twin):
    run = Run(twin)
    algorithm = run.algorithm()
    with run.engine(enable_lora=False) as engine:
        # Each rollout runs while the one before it is trained on.
        first, second = run.rollout(engine), run.rollout(engine)
        run.train(algorithm, first)
        run.sync_merged(engine)
        third = run.rollout(engine)
        run.train(algorithm, second)
        with pytest.raises(Mismatch, match="lag behind"):
            run.train(algorithm, third)
    run = Run(twin, lora=False)
    with pytest.raises(Mismatch, match="full weights.*num_updates_per_batch: 1"):
        run.train(run.algorithm(), first, updates=2)


def test_mistakes_in_a_recipe_are_named(twin):
    run = Run(twin)
    with run.engine() as engine:
        rows = run.rollout(engine)
    with support.diffusion_engine(twin, config={"return_means": False}) as engine:
        without_means = run.rollout(engine)
    with pytest.raises(InvalidRequest, match="return_means"):
        run.train(run.algorithm(), without_means)
    with pytest.raises(Mismatch, match="eta is 0.5"):
        run.train(run.algorithm(params=support.diffusion_params(eta=0.5)), rows)
    with pytest.raises(Mismatch, match="model output"):
        run.train(run.algorithm(tolerance=1e-6), rows)
    swapped = rows.clone()
    swapped.conditions["text"] = rows.conditions["text"].select(torch.tensor([1, 0, 3, 2]))
    with pytest.raises(Mismatch, match="model output"):
        run.train(run.algorithm(), swapped)
    rows.segment.engine_records = None
    with pytest.raises(InvalidRequest, match="recipe's `rollout`"):
        run.train(run.algorithm(), rows)


@twins("qwen3")
def test_another_temperature_is_named(twin):
    run = Run(twin)
    with run.engine() as engine, pytest.raises(Mismatch, match="sampling_temperature is 1.0"):
        run.train(run.algorithm(sampling_temperature=1.0), run.rollout(engine))


def train_on_a_rank(rank, twin, folder):
    torch.set_num_threads(1)
    torch.Tensor.cuda = lambda tensor: tensor
    torch.manual_seed(0)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    run = Run(twin, master_dtype="fp32")
    algorithm = run.algorithm()
    shards = []
    with run.engine() as engine:
        for _ in range(2):
            run.sync(engine)
            shards.append(run.rollout(engine).chunk(2)[rank])
            first, second = run.train(algorithm, shards[-1], updates=2)
            assert is_exact(first) and not is_exact(second)
    with pytest.raises(Mismatch, match="2 policies"):
        run.train(algorithm, shards[rank])
    dist.destroy_process_group()


def test_two_ranks_agree(twin, tmp_path):
    ranks = torch.multiprocessing.spawn(train_on_a_rank, (twin, tmp_path), nprocs=2, join=False)
    deadline = time.monotonic() + 240
    with contextlib.ExitStack() as stack:
        for process in ranks.processes:
            stack.callback(process.kill)
        while not ranks.join(timeout=1):
            assert time.monotonic() < deadline
