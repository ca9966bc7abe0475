"""The language-model engine's answers and lifecycle, against transformers and PEFT."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from conftest import BINARY, SMOL
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LogitsProcessorList
from transformers import generation as processors

from tools.records.language import log_probs
from tools.serving import message, post, serving, wait_until

QWEN3 = pytest.mark.parametrize("twin", ["qwen3"], indirect=True)
PROMPT = [7 * index % 400 for index in range(150)]
TURNS = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "  Naïve {{ braces }} <b> & 猫?\n"},
    {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."},
    {"role": "user", "content": "What is 1234 + 5?"},
]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": [1, 2.5], "é": "<>"}}}
USE = [{"role": "assistant", "content": "", "tool_calls": [CALL]}, {"role": "tool", "content": "3"}]

pytestmark = pytest.mark.usefixtures("no_gradients")


def load(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def generate(served, ids=PROMPT, fields=None, **sampling):
    sampling = {"max_new_tokens": 8, "sampling_seed": 1, "ignore_eos": True} | sampling
    body = {"input_ids": ids, "sampling_params": sampling, "return_logprob": True} | (fields or {})
    return post(served, "/generate", **body)


def token_logprobs(reply, side="output"):
    return reply["meta_info"][f"{side}_token_logprobs"]


def assert_close(ours, theirs):
    gaps = (torch.tensor([triple[0] for triple in ours]) - torch.as_tensor(theirs)).abs()
    print(f"largest difference {gaps.max():.1e}, mean {gaps.mean():.1e}")
    assert gaps.max() <= 1e-3 and gaps.mean() <= 5e-5


def assert_decodes_as(served, model, prompt=PROMPT, count=8):
    """Decoding is greedy if each token is the likeliest after those before, so one pass will do."""
    reply = generate(served, prompt, temperature=0, max_new_tokens=count)
    best = log_probs(model, prompt + reply["output_ids"])[len(prompt) - 1 : -1].max(1)
    assert reply["output_ids"] == best.indices.tolist() and len(best.indices) == count
    assert_close(token_logprobs(reply), best.values)


def test_smollm2_decodes_and_scores_as_transformers_does(smol):
    model, tokenizer = load(SMOL), AutoTokenizer.from_pretrained(SMOL)
    assert_decodes_as(
        smol, model, tokenizer.apply_chat_template(TURNS, add_generation_prompt=True).input_ids, 32
    )

    ids = tokenizer((Path(__file__).parents[2] / "LICENSE").read_text()).input_ids[:700]
    wanted = {"logprob_start_len": 2, "top_logprobs_num": 3, "token_ids_logprob": [9, 4]}
    meta = generate(smol, ids, wanted, max_new_tokens=0)["meta_info"]
    expected = log_probs(model, ids)[2:-1]
    assert meta["input_token_logprobs"][0] == [None, ids[2], None]
    assert_close(meta["input_token_logprobs"][1:], expected[range(len(expected)), ids[3:]])
    assert_close(sum(meta["input_top_logprobs"][1:], []), expected.topk(3).values.flatten())
    assert_close(sum(meta["input_token_ids_logprobs"][1:], []), expected[:, [9, 4]].flatten())


@pytest.mark.parametrize("temperature", [1, 0.7])
def test_scoring_smollm2s_rollout_gives_its_bits(smol, temperature):
    rolled = generate(smol, temperature=temperature, max_new_tokens=50)
    smol.http.post("/flush_cache").raise_for_status()
    wanted = {"logprob_start_len": len(PROMPT) - 1, "temp_scaled_logprobs": True}
    scored = generate(
        smol, PROMPT + rolled["output_ids"], wanted, temperature=temperature, max_new_tokens=0
    )
    assert token_logprobs(scored, "input")[1:] == token_logprobs(rolled)


@pytest.mark.parametrize("twin", ["qwen2.5"], indirect=True)
@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "llama3_1", "smollm2"])
def test_chat_templates_give_the_tokens_of_transformers(start, smol, twin, tmp_path, template):
    served, folder = smol, SMOL
    if template != "smollm2":
        if "ROLLFLOW_TOKENIZERS" not in os.environ and "CI" not in os.environ:
            pytest.skip("ROLLFLOW_TOKENIZERS is not set (see docs/development.md)")
        real = Path(os.environ["ROLLFLOW_TOKENIZERS"])
        folder = shutil.copytree(twin, tmp_path / "m")
        shutil.copytree(real / "qwen", folder, dirs_exist_ok=True)
        shutil.copy(real / f"{template}.jinja", folder / "chat_template.jinja")
        served = start(f"--model {folder}")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    for turns in (TURNS, TURNS[1:2], TURNS + USE):
        for options in ({}, {"enable_thinking": False}, {"tools": [CALL]}):
            expected = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, **options
            ).input_ids
            reply = post(served, "/tokenize", messages=turns, chat_template_kwargs=options)
            assert reply["tokens"] == expected


@QWEN3
def test_samples_follow_the_filtered_distribution_and_report_the_unfiltered(start, twin):
    served, ids = start(f"--model {twin}"), torch.tensor([PROMPT])
    penalties = {"temperature": 0.7, "repetition_penalty": 1.4, "logit_bias": {"11": 2}}
    penalties["penalize_prompt"] = True
    logits = processors.RepetitionPenaltyLogitsProcessor(1.4)(ids, load(twin)(ids).logits[:, -1])
    logits[0, 11] += 2
    logits /= 0.7
    filters = {
        "top_k": processors.TopKLogitsWarper(6),
        "top_p": processors.TopPLogitsWarper(0.3),
        "min_p": processors.MinPLogitsWarper(0.25),
    }
    for name, warper in filters.items():
        replies = generate(
            served, n=3000, max_new_tokens=1, **penalties, **{name: getattr(warper, name)}
        )
        tokens = torch.tensor([reply["output_ids"][0] for reply in replies])
        assert_close(
            [token_logprobs(reply)[0] for reply in replies], logits[0].log_softmax(0)[tokens]
        )
        expected = 3000 * LogitsProcessorList([warper])(ids, logits.clone())[0].softmax(0)
        counts = tokens.bincount(minlength=len(expected))
        assert ((counts - expected).abs() <= 4 * expected.sqrt()).all(), name


@QWEN3
def test_frequency_and_presence_penalties_count_only_the_completion(start, twin):
    penalties = {"frequency_penalty": 0.5, "presence_penalty": -2, "logit_bias": {"7": 6}}
    reply = generate(start(f"--model {twin}"), **penalties)
    tokens, expected = reply["output_ids"], []
    for index, logits in enumerate(log_probs(load(twin), PROMPT + tokens)[len(PROMPT) - 1 : -1]):
        counts = torch.tensor(tokens[:index], dtype=torch.long).bincount(minlength=len(logits))
        logits[7] += 6
        expected.append((logits - 0.5 * counts + 2 * (counts > 0)).log_softmax(0)[tokens[index]])
    assert tokens.count(7) > 2
    assert_close(token_logprobs(reply), torch.stack(expected))


@pytest.mark.parametrize("twin", ["qwen3-moe"], indirect=True)
def test_fused_experts_load_and_sync_as_single_ones_do(start, twin, tmp_path):
    served, model = start(f"--model {twin}"), load(twin)
    before, state = token_logprobs(generate(served)), model.state_dict()
    assert "model.layers.1.mlp.experts.gate_up_proj" in state
    save_file(state, shutil.copytree(twin, tmp_path / "fused") / "model.safetensors")
    assert token_logprobs(generate(start(f"--model {tmp_path}/fused"))) == before
    state["model.layers.1.mlp.experts.gate_up_proj"][:, :24] *= -1
    served.http.post("/update_weights_from_tensor", content=message(state)).raise_for_status()
    assert token_logprobs(generate(served)) != before
    assert_decodes_as(served, model)
    post(served, "/update_weights_from_disk", model_path=str(twin))
    assert token_logprobs(generate(served)) == before


@pytest.mark.parametrize("twin", ["qwen2.5", "qwen3"], indirect=True)
def test_adapters_agree_with_peft_and_share_batches(start, twin, tmp_path):
    served = start(f"--model {twin} --enable-lora")
    base = token_logprobs(generate(served))
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")] + ["lm_head"]
    model = get_peft_model(load(twin), LoraConfig(r=4, lora_alpha=9, target_modules=targets))
    model.save_pretrained(tmp_path / "zero", save_embedding_layers=False)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    model.save_pretrained(tmp_path / "policy", save_embedding_layers=False)
    for name in ("zero", "policy"):
        post(served, "/load_lora_adapter", lora_name=name, lora_path=str(tmp_path / name))
    mixed = generate(served, [PROMPT] * 3, {"lora_path": ["zero", "policy", None]})
    assert token_logprobs(mixed[0]) == base == token_logprobs(mixed[2]) != token_logprobs(mixed[1])
    post(served, "/v1/set_lora", lora_nickname="policy")
    assert token_logprobs(generate(served)) == token_logprobs(mixed[1])
    assert_decodes_as(served, model)


def computed(served):
    return served.counter("computed_tokens")


@QWEN3
def test_a_groups_prompt_is_computed_once_however_it_is_sent(start, twin):
    served = start(f"--model {twin}")
    siblings = generate(served, n=16)
    wait_until(lambda: computed(served) == len(PROMPT) + 16 * 7)
    seed = siblings[5]["meta_info"]["sampling_seed"]
    again = generate(served, sampling_seed=seed)
    assert token_logprobs(again) == token_logprobs(siblings[5])
    assert again["meta_info"]["cached_tokens"] == len(PROMPT) - 1
    served.http.post("/flush_cache").raise_for_status()
    cached = [reply["meta_info"]["cached_tokens"] for reply in generate(served, [PROMPT] * 16)]
    assert sorted(cached) == [0] + [len(PROMPT) - 1] * 15


@QWEN3
def test_a_shortage_of_pages_retracts_and_changes_no_bit(start, twin):
    roomy, cramped = (
        generate(start(f"--model {twin} {flags}"), n=8, max_new_tokens=200)
        for flags in ("", "--max-total-tokens 400")
    )
    assert list(map(token_logprobs, roomy)) == list(map(token_logprobs, cramped))
    assert sum(reply["meta_info"]["num_retractions"] for reply in cramped) > 0


def interrupted(served, pool, mode, **fields):
    """A long request, paused once it has some tokens."""
    before = computed(served)
    pending = pool.submit(generate, served, [5, 6], fields, max_new_tokens=120)
    wait_until(lambda: computed(served) > before + 3)
    post(served, "/pause_generation", mode=mode)
    return pending


def test_each_pause_keeps_its_meaning(smol):
    whole = token_logprobs(generate(smol, [5, 6], max_new_tokens=120))
    with ThreadPoolExecutor() as pool:
        for mode, retractions in (("in_place", 0), ("retract", 1), ("abort", 0)):
            pending = interrupted(smol, pool, mode)
            post(smol, "/continue_generation")
            meta, got = pending.result()["meta_info"], token_logprobs(pending.result())
            assert meta["finish_reason"]["type"] == ("abort" if mode == "abort" else "length")
            assert got and got == whole[: len(got)] and (len(got) == 120) == (mode != "abort")
            assert meta["num_retractions"] == retractions
        pending = interrupted(smol, pool, "in_place", rid="mine")
        smol.http.post("/abort_request", json={"rid": "mine"}).raise_for_status()
        assert pending.result()["meta_info"]["finish_reason"]["type"] == "abort"
        post(smol, "/continue_generation")


@pytest.mark.parametrize("mode", ["in_place", "retract"])
def test_an_update_while_paused_leaves_no_stale_keys(smol_folder, mode):
    flags = ("--model", smol_folder, "--max-total-tokens", "2048")
    with serving(BINARY, *flags) as served, ThreadPoolExecutor() as pool:
        generate(served)
        running = interrupted(served, pool, mode)
        waiting = pool.submit(generate, served)
        wait_until(lambda: sum(served.load()) == 2)
        update = {"model.layers.0.self_attn.v_proj.weight": torch.full((192, 576), 0.01)}
        body = message(update, weight_version="new")
        served.http.post("/update_weights_from_tensor", content=body).raise_for_status()
        post(served, "/continue_generation")
        reply, queued = running.result(), waiting.result()
        old, new = reply["meta_info"]["weight_versions"]
        assert (old["version"], old["end"]) == ("0", new["start"])
        assert (new["version"], new["end"]) == ("new", 120)

        served.http.post("/flush_cache").raise_for_status()
        wanted = {"logprob_start_len": 1 + new["start"]}
        scored = generate(served, [5, 6, *reply["output_ids"]], wanted, max_new_tokens=0)
        assert token_logprobs(scored, "input")[1:] == token_logprobs(reply)[new["start"] :]
        assert token_logprobs(queued) == token_logprobs(generate(served))
        assert queued["meta_info"]["cached_tokens"] == 0


def test_every_kind_of_sleep_frees_memory_and_waking_restores_it(smol):
    process = psutil.Process(smol.process.pid)
    expected = token_logprobs(generate(smol, temperature=0))

    def change(route, body):
        before = process.memory_info().rss
        smol.http.post(f"/{route}_memory_occupation", json=body).raise_for_status()
        return (process.memory_info().rss - before) / 2**20

    # The first sleep also frees what earlier requests left, which is not to be counted.
    change("release", {"tags": ["cuda_graph"]}), change("resume", {})
    for body in [{}, {"tags": None}, {"tags": []}] * 3 + [
        {"tags": ["kv_cache"]},
        {"tags": ["weights", "kv_cache"]},
    ]:
        freed = -change("release", body)
        assert smol.http.post("/generate", json={"text": "a"}).status_code == 409
        restored = change("resume", body)
        print(f"{body}: freed {freed:.0f} MiB, restored {restored:.0f}")
        assert min(freed, restored) >= 256
        assert token_logprobs(generate(smol, temperature=0)) == expected
    change("release", {})
    assert change("resume", {"tags": ["weights"]}) >= 256
    assert smol.http.get("/is_sleeping").json()["is_sleeping"]
    assert change("resume", {"tags": ["kv_cache", "cuda_graph"]}) >= 256
    assert token_logprobs(generate(smol, temperature=0)) == expected
