"""Language models as GGUF and in block FP8, against transformers on the dequantized weights."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from files_support import every_type, refusal, succeeds
from safetensors.torch import load_file, save_file
from test_language import TURNS, assert_decodes_as, generate, load, token_logprobs
from transformers import AutoTokenizer

from tools.records import language, published, recipe, twins
from tools.serving import post
from tools.weight_files import ggufs, scaled

TEXTS = [
    "  Naïve 猫?\r\n\n\tI'LL pay 1234567.89€ e\u0301 ",
    "<|im_start|>a<think>b<|im_end|>",
    "a  b   ",
]
Q8_0 = ggufs.only(gguf.GGMLQuantizationType.Q8_0)

pytestmark = pytest.mark.usefixtures("no_gradients")


def wide_twin(name, parent):
    """Its widths leave short blocks at the edges of Qwen3's scales."""
    folder = Path(shutil.copytree(twins.RECORDS / name, parent / name))
    AutoTokenizer.from_pretrained(folder).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"hidden_size": 256, "intermediate_size": 160}
    config |= {"moe_intermediate_size": 32, "mlp_only_layers": []} if "moe" in name else {}
    (folder / "config.json").write_text(json.dumps(config))
    shapes = language.unfused(published.stored_shapes(config))
    recipe.write_file(folder, "model.safetensors", {"dtype": "BF16", "tensors": shapes})
    return folder


def with_weights(folder, tensors, parent):
    (copy := parent / "dequantized").mkdir()
    shutil.copy(folder / "config.json", copy)
    save_file({name: x.contiguous() for name, x in tensors.items()}, copy / "model.safetensors")
    return load(copy)


def assert_tokenizes_as(served, tokenizer, texts=TEXTS):
    for text in texts:
        ids = post(served, "/tokenize", prompt=text)["tokens"]
        assert ids == tokenizer(text).input_ids
        decoded = post(served, "/detokenize", tokens=ids, skip_special_tokens=True)["text"]
        assert decoded == tokenizer.decode(ids, skip_special_tokens=True)


def test_smollm2_in_q8_0_has_the_tokens_text_and_log_probs_of_transformers(
    start, smol_folder, tmp_path
):
    folder, path = Path(smol_folder), tmp_path / "smol.gguf"
    model = with_weights(folder, ggufs.write_language_model(folder, path, Q8_0, "smollm"), tmp_path)
    served = start(f"--model {path} --max-total-tokens 2048")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert_tokenizes_as(served, tokenizer)
    prompt = tokenizer.apply_chat_template(TURNS, add_generation_prompt=True)["input_ids"]
    assert_decodes_as(served, model, prompt, count=12)
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=16)[
        0, len(prompt) :
    ]
    reply = post(served, "/v1/chat/completions", messages=TURNS, temperature=0, max_tokens=16)
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(
        ids, skip_special_tokens=True
    )
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["completion_tokens"] == len(ids)


@pytest.mark.parametrize("name", language.CONFIGS)
def test_every_architecture_decodes_from_a_gguf_of_every_type(start, name, tmp_path):
    folder, extra = wide_twin(name, tmp_path), {}
    if name == "llama3":
        scaled_frequencies = load(folder).model.rotary_emb.inv_freq
        extra["rope_freqs.weight"] = 500.0 ** -(torch.arange(32) / 32) / scaled_frequencies
    split = {"split_max_tensors": 12} if name == "qwen3" else {}
    read = ggufs.write_language_model(
        folder, tmp_path / "a.gguf", every_type(), "qwen2", extra, **split
    )
    served = start(f"--model {max(tmp_path.glob('a*.gguf'))}")
    assert_decodes_as(served, with_weights(folder, read, tmp_path))
    assert_tokenizes_as(served, AutoTokenizer.from_pretrained(folder))


def test_llama_3s_rule_and_sentencepiece_give_the_ids_of_transformers(start, tmp_path, monkeypatch):
    """transformers builds both tokenizers from the same file."""
    folder, path = wide_twin("llama-biased", tmp_path), tmp_path / "a.gguf"

    def sentencepiece(writer, _, size, __):
        pieces = ["▁", *"abcdr", "▁a", "ab", "▁ab", "br", "abr", "ca", "▁c", "▁ca", "ad", "▁▁"]
        tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
        types = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
        writer.add_tokenizer_model("llama")
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        writer.add_token_scores([-float(index * 7 % 17) for index in range(len(tokens))])
        writer.add_bos_token_id(1)
        writer.add_eos_token_id(2)
        writer.add_unk_token_id(0)
        writer.add_add_bos_token(True)

    def digits(writer, *_):
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        merges = ["1 2", "12 3", "123 4", "Ġ a"]
        tokens = [
            *bytes_to_unicode().values(),
            *(merge.replace(" ", "") for merge in merges),
            "<s>",
        ]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list(tokens)
        writer.add_token_merges(merges)
        writer.add_token_types([1] * (len(tokens) - 1) + [3])
        writer.add_bos_token_id(len(tokens) - 1)

    monkeypatch.setattr(ggufs, "add_tokenizer", sentencepiece)
    ggufs.write_language_model(folder, path, Q8_0, "")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path, gguf_file=path.name)
    served = start(f"--model {path}")
    for text in ("abracadabra", "a cab 猫 cad"):
        ids = post(served, "/tokenize", prompt=text)["tokens"]
        assert ids == [1, *tokenizer(text, add_special_tokens=False).input_ids]

    monkeypatch.setattr(ggufs, "add_tokenizer", digits)
    ggufs.write_language_model(folder, path := tmp_path / "b.gguf", Q8_0, "")
    # Digits go in threes, so 1234 is never reached: <s>, 123, 4, 12, and a with its space.
    assert post(start(f"--model {path}"), "/tokenize", prompt="123412 a")["tokens"] == [
        260,
        257,
        19,
        256,
        259,
    ]


@pytest.mark.parametrize("name", ["qwen3", "qwen3-moe"])
def test_block_fp8_decodes_as_its_dequantized_weights_do(start, name, tmp_path):
    folder = wide_twin(name, tmp_path)
    file = scaled.in_blocks(load_file(folder / "model.safetensors"), 128)
    model = with_weights(folder, file.dequantized, tmp_path)
    (folder / "model.safetensors").unlink()
    # A weight and its scales may lie in different shards.
    places = {name: f"{'_scale' in name}.safetensors" for name in file.tensors}
    for shard in set(places.values()):
        save_file({k: x for k, x in file.tensors.items() if places[k] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = json.loads((folder / "config.json").read_text())
    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    served = start(f"--model {folder}")
    assert_decodes_as(served, model)
    assert token_logprobs(generate(start(f"--model {folder} --tp 2"))) == token_logprobs(
        generate(served)
    )

    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": {"quant_method": "awq"}})
    )
    assert '"awq", which is not supported' in refusal("generate", "a", "--model", folder)


def test_a_gguf_that_cannot_run_is_refused_and_still_described(tmp_path):
    folder, path = wide_twin("qwen2.5", tmp_path), tmp_path / "a.gguf"
    ggufs.write_language_model(folder, path, Q8_0, "tekken")
    assert '"tekken", which is not supported' in refusal("generate", "a", "--model", path)
    described = succeeds("inspect", path).stdout
    assert (
        "a language model" in described and "Q8_0" in described and "qwen2.block_count" in described
    )
    path.write_bytes(path.read_bytes().replace(b"qwen2", b"gemma"))
    assert '"gemma" is not supported' in refusal("generate", "a", "--model", path)
