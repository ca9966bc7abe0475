"""Adapter files as today's tools write them, against what diffusers and PEFT make of them."""

import copy

import peft
import pytest
import test_language as language
import torch
from diffusers.loaders.single_file_utils import convert_sd3_transformer_checkpoint_to_diffusers
from diffusers.utils import convert_state_dict_to_diffusers
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from test_adapters import ATTENTION, PAIR, PLAIN, assert_agrees, inject, original_layers, put
from test_families import (
    HIDDEN_SIZE,
    KEYS,
    ServerAndReference,
    add,
    convert_flux,
    flux_layers,
    random_adapter,
    wan_layers,
)

from tools.records import pipelines
from tools.serving import message, post

FLUX = pytest.mark.parametrize("twin", ["flux.1-dev"], indirect=True)
CLIP = "text_encoders.clip_l.transformer."

pytestmark = pytest.mark.usefixtures("seeded", "no_gradients")


@pytest.fixture
def pair(start, twin):
    return ServerAndReference(start(f"--model {twin} --enable-lora"), twin)


def ignored_keys(served):
    return served.http.get("/v1/adapters").json()["adapters"][0]["ignored_keys"]


def refusal(served, path):
    reply = served.http.post("/v1/set_lora", json={"lora_nickname": "no", "lora_path": str(path)})
    assert reply.status_code == 400, reply.text
    return reply.text


@FLUX
def test_xlabs_names_agree_with_diffusers(pair, tmp_path):
    layers = {"single_blocks.1.processor.qkv_lora": (3, 1)}
    layers["single_blocks.1.processor.proj_lora"] = (1, 5)
    for block, stream in ((0, 1), (0, 2), (1, 1), (1, 2)):
        layers[f"double_blocks.{block}.processor.qkv_lora{stream}"] = (3, 1)
        layers[f"double_blocks.{block}.processor.proj_lora{stream}"] = (1, 1)
    tensors = {}
    for name, (outputs, inputs) in layers.items():
        tensors[f"{name}.down.weight"] = 0.15 * torch.randn(4, inputs * HIDDEN_SIZE)
        tensors[f"{name}.up.weight"] = 0.15 * torch.randn(outputs * HIDDEN_SIZE, 4)
    pair.set_lora(tmp_path / "xlabs.safetensors", tensors)
    pair.pipe.load_lora_weights(tmp_path / "xlabs.safetensors")
    pair.assert_agrees()


@FLUX
def test_clip_as_transformers_5_names_it_agrees_with_peft(pair, tmp_path):
    options = {"target_modules": ["q_proj", "v_proj", "fc2"], "alpha_pattern": {"^encoder.*fc2": 9}}
    tensors, config = inject(pair.pipe, "text_encoder", r=4, lora_alpha=3, **options)
    assert not any("text_model" in key for key in tensors)
    layers = {key.removeprefix("text_encoder."): x for key, x in tensors.items()}
    pair.pipe.save_lora_weights(
        tmp_path, text_encoder_lora_layers=layers, text_encoder_lora_adapter_metadata=config
    )
    post(pair.served, "/v1/set_lora", lora_nickname="clip", lora_path=str(tmp_path))
    pair.assert_agrees()


@FLUX
def test_the_differences_that_comfyui_extracts_are_added(pair, tmp_path):
    tensors, dense = random_adapter(flux_layers(is_klein=False), KEYS["comfy"])

    def differ(name, parameter, ending, shape):
        dense[f"{name}.{parameter}"] = 0.05 * torch.randn(shape)
        tensors[f"diffusion_model.{name}.{ending}"] = dense[f"{name}.{parameter}"]

    for name, update in list(dense.items()):
        differ(name.removesuffix(".weight"), "bias", "diff_b", len(update))
    for name in ("double_blocks.0.img_attn.qkv", "single_blocks.1.linear1"):
        tensors = {k: x for k, x in tensors.items() if name not in k or k.endswith("diff_b")}
        differ(name, "weight", "diff", dense[f"{name}.weight"].shape)
    head = pair.pipe.transformer.config.attention_head_dim
    differ("double_blocks.1.txt_attn.norm.key_norm", "scale", "diff", head)
    differ("single_blocks.0.norm.query_norm", "scale", "scale.diff", head)
    add(pair.pipe.transformer, convert_flux(dense))

    encoders = {f"{CLIP}text_model.": pair.pipe.text_encoder}
    encoders["text_encoders.t5xxl.transformer."] = pair.pipe.text_encoder_2
    for prefix, encoder in encoders.items():
        for name, parameter in encoder.named_parameters():
            if parameter.ndim == 1:
                key = prefix + name.replace(".weight", ".diff").replace(".bias", ".diff_b")
                tensors[key] = 0.1 * torch.randn_like(parameter) * ("layer_norm2" not in name)
                parameter += tensors[key]
    embedding = f"{CLIP}text_model.embeddings.position_embedding"
    idle = {f"{embedding}.lora_up.weight": torch.zeros(77, 2)}
    idle[f"{embedding}.lora_down.weight"] = torch.ones(2, 24)
    idle[f"{CLIP}text_projection.diff"] = torch.ones(24, 24)
    pair.set_lora(tmp_path / "extracted.safetensors", tensors | idle)
    pair.assert_agrees()
    assert sorted(ignored_keys(pair.served)) == sorted(idle)

    idle[f"{embedding}.lora_up.weight"][76, 1] = 1
    save_file(tensors | idle, tmp_path / "embedding.safetensors")
    assert "position_embedding" in refusal(pair.served, tmp_path / "embedding.safetensors")


def test_sd3s_biases_are_split_and_swapped_as_its_weights_are(pair, tmp_path):
    tensors, dense = {}, {"pos_embed": torch.zeros(1)}
    for name, shape in original_layers().items():
        dense[f"{name}.weight"] = torch.zeros(shape)
        dense[f"{name}.bias"] = 0.05 * torch.randn(shape[0])
        tensors[f"diffusion_model.{name}.diff_b"] = dense[f"{name}.bias"]
    add(pair.pipe.transformer, convert_sd3_transformer_checkpoint_to_diffusers(dense))
    pair.set_lora(tmp_path / "biases.safetensors", tensors)
    pair.assert_agrees()

    # The same biases, as those of pairs that are zero.
    tensors = {key.replace("diff_b", "lora_B.bias"): x for key, x in tensors.items()}
    for name, (outputs, inputs) in original_layers().items():
        inputs = (16, 2, 2) if name == "x_embedder.proj" else (inputs,)
        tensors[f"diffusion_model.{name}.lora_A.weight"] = torch.ones(1, *inputs)
        tensors[f"diffusion_model.{name}.lora_B.weight"] = torch.zeros(outputs, 1)
    pair.set_lora(tmp_path / "pairs.safetensors", tensors)
    pair.assert_agrees()


@pytest.mark.parametrize("twin", ["wan2.2-i2v-a14b"], indirect=True)
def test_a_wan_2_1_file_runs_on_2_2_and_its_other_keys_are_named(start, twin, capfd, tmp_path):
    pair = ServerAndReference(start(f"--model {twin} --enable-lora"), twin)
    image = {f"blocks.{n}.cross_attn.{letter}_img": (-1, -1) for n in range(2) for letter in "kv"}
    absent, _ = random_adapter(image, KEYS["comfy"])
    tensors, _ = random_adapter(
        {k: v for k, v in wan_layers().items() if "blocks" in k}, KEYS["comfy"]
    )
    path = tmp_path / "i2v.safetensors"
    pair.set_lora(path, tensors | absent, target="transformer")
    pair.pipe.load_lora_weights(path)
    pair.assert_agrees()
    assert sorted(ignored_keys(pair.served)) == sorted(absent)
    log = capfd.readouterr().err
    assert all(key in log for key in absent)

    sent = {key: x for key, x in (tensors | absent).items() if not key.endswith("alpha")}
    reply = put(pair.served, "policy", sent, PLAIN)
    assert reply.status_code == 400 and "k_img" in reply.text
    save_file(absent, path)
    assert "k_img" in refusal(pair.served, path)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_each_option_of_peft_gives_its_result_or_is_refused_by_name(pair, tmp_path):
    base = pair.pipe.transformer

    def save(config):
        model = get_peft_model(copy.deepcopy(base), config)
        for name, weight in model.named_parameters():
            if name.endswith(("lora_A.default.weight", "lora_B.default.weight", "default.bias")):
                weight += 0.1 * torch.randn_like(weight)
        model.save_pretrained(tmp_path)
        pair.pipe.transformer = model.base_model.model.eval()

    def lora(**options):
        return LoraConfig(r=4, lora_alpha=6, target_modules=ATTENTION, **options)

    for config in (
        lora(init_lora_weights="eva", eva_config=peft.EvaConfig(rho=1.5), rank_pattern={"to_k": 2}),
        lora(lora_bias=True, alpha_pattern={"to_v": 1}),
        lora(init_lora_weights="nora", lora_dropout=0.5, exclude_modules=["to_v"]),
        lora(
            init_lora_weights="mica", layers_to_transform=[0], layers_pattern="transformer_blocks"
        ),
    ):
        save(config)
        post(pair.served, "/v1/set_lora", lora_nickname="a", lora_path=str(tmp_path))
        pair.assert_agrees()

    others = {"bias": "all", "modules_to_save": ["proj_out"]}
    others |= {"init_lora_weights": "pissa", "kasa_config": {"beta": 0.1}}
    refused = {name: lora(**{name: value}) for name, value in others.items()}
    refused["IA3"] = peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[])
    for name, config in refused.items():
        save(config)
        assert name in refusal(pair.served, tmp_path)

    base.add_adapter(lora(init_lora_weights=False, use_rslora=True, alpha_pattern={"to_q": 1}))
    pair.pipe.transformer = base
    base.save_lora_adapter(tmp_path / "model")
    post(pair.served, "/v1/set_lora", lora_nickname="a", lora_path=str(tmp_path / "model"))
    pair.assert_agrees()
    base.save_lora_adapter(tmp_path / "pickled", safe_serialization=False)
    assert "safe_serialization" in refusal(pair.served, tmp_path / "pickled")


@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_lora_bias_agrees_with_diffusers_and_with_a_trainer(start, twin, tmp_path):
    served = start(f"--model {twin} --enable-lora")
    trained, parts = pipelines.load(twin), {}
    targets = {"transformer": [*ATTENTION, "linear", "pos_embed.proj"]}
    targets["text_encoder"] = ["q_proj", "v_proj", "fc2"]
    for component, layers in targets.items():
        options = {"r": 4, "lora_alpha": 6, "lora_bias": True, "target_modules": layers}
        tensors, config = inject(trained, component, **options)
        if component == "transformer":
            put(served, "policy", tensors, config).raise_for_status()
            assert_agrees(served, trained)
        state = {key.split(".", 1)[1]: x for key, x in tensors.items()}
        is_encoder = component == "text_encoder"
        state = convert_state_dict_to_diffusers(state) if is_encoder else state
        parts[f"{component}_lora_layers"] = state
        parts[f"{component}_lora_adapter_metadata"] = config

    # A file with no metadata has no alpha, and only its keys tell of the biases.
    bare = {name: part for name, part in parts.items() if name.endswith("layers")}
    for name, saved in (("whole", parts), ("bare", bare)):
        trained.save_lora_weights(tmp_path / name, **saved)
        pipe = pipelines.load(twin)
        pipe.load_lora_weights(tmp_path / name, adapter_name=name)
        pipe.set_adapters(name, 0.7)
        path = str(tmp_path / name)
        post(served, "/v1/set_lora", lora_nickname=name, lora_path=path, strength=0.7)
        assert_agrees(served, pipe)

    key = "transformer.proj_out.lora_B.bias"
    for bias, has_bias, cause in [
        (torch.ones(64), False, "lora_bias is false"),
        (torch.ones(63), True, "needs [64]"),
        (torch.ones(64) / 0, True, "NaN"),
    ]:
        reply = put(served, "policy", PAIR | {key: bias}, PLAIN | {"lora_bias": has_bias})
        assert reply.status_code == 400 and cause in reply.text and key in reply.text

    # A pair that is zero may be passed over, but not the bias beside it.
    stray = {"lora_A.weight": torch.ones(2, 3), "lora_B.weight": torch.zeros(3, 2)}
    stray["lora_B.bias"] = torch.ones(3)
    stray = {f"transformer.stray.{ending}": x for ending, x in stray.items()}
    save_file(PAIR | stray, tmp_path / "stray.safetensors")
    assert "stray.lora_B.bias" in refusal(served, tmp_path / "stray.safetensors")


@pytest.mark.filterwarnings("ignore:.*lora_bias")
@pytest.mark.parametrize("twin", ["klein-4b"], indirect=True)
def test_lora_bias_needs_no_bias_in_the_layer(pair):
    assert pair.pipe.transformer.proj_out.bias is None
    options = {"r": 4, "lora_alpha": 2, "lora_bias": True, "target_modules": "all-linear"}
    put(pair.served, "policy", *inject(pair.pipe, "transformer", **options)).raise_for_status()
    pair.assert_agrees()


def adapted_language_model(twin, **options):
    targets = ["q_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"]
    config = LoraConfig(r=4, lora_alpha=2, target_modules=targets, **options)
    model = get_peft_model(language.load(twin), config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.1)
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("twin", ["qwen2.5"], indirect=True)
@pytest.mark.parametrize("flags", ["", "--tp-size 2"])
def test_a_language_models_lora_biases_agree_with_peft_and_share_batches(
    start, twin, flags, tmp_path
):
    served = start(f"--model {twin} --enable-lora {flags}")
    alone = {None: language.token_logprobs(language.generate(served))}
    for name in ("a", "b"):
        model = adapted_language_model(twin, lora_bias=True)
        model.save_pretrained(tmp_path / name)
        post(served, "/v1/set_lora", lora_nickname=name, lora_path=str(tmp_path / name))
        language.assert_decodes_as(served, model)
        alone[name] = language.token_logprobs(language.generate(served))
    post(served, "/v1/unmerge_lora_weights")
    served.http.post("/flush_cache").raise_for_status()
    names = ["a", None, "b", "a"]
    mixed = language.generate(served, [language.PROMPT] * len(names), {"lora_path": names})
    assert [language.token_logprobs(reply) for reply in mixed] == [alone[name] for name in names]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("twin", ["qwen2.5", "qwen3"], indirect=True)
def test_a_saved_head_loads_only_if_it_is_the_models(start, twin, tmp_path):
    model, key = adapted_language_model(twin), "base_model.model.lm_head.base_layer.weight"
    model.save_pretrained(tmp_path)
    served = start(f"--model {twin} --lora {tmp_path}")
    language.assert_decodes_as(served, model)
    state, config = get_peft_model_state_dict(model), model.peft_config["default"].to_dict()
    put(served, "policy", state, config).raise_for_status()
    language.assert_decodes_as(served, model)
    put(served, "half", state | {key: state[key].bfloat16()}, config).raise_for_status()

    head = state[key]
    trained = head.clone()
    trained[-1, -1] += 1e-3
    for other in (trained, torch.cat([head, head[:1]])):
        save_file(state | {key: other}, tmp_path / "adapter_model.safetensors")
        text = refusal(served, tmp_path)
        assert key in text and "save_embedding_layers" in text

    plain = get_peft_model(
        language.load(twin), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    )
    plain.save_pretrained(tmp_path / "both", save_embedding_layers=True)
    post(served, "/v1/set_lora", lora_nickname="both", lora_path=str(tmp_path / "both"))
    language.assert_decodes_as(served, plain)

    name = "model.embed_tokens.weight" if model.config.tie_word_embeddings else "lm_head.weight"
    body = message({name: 2 * head})
    served.http.post("/update_weights_from_tensor", content=body).raise_for_status()
    reply = put(served, "policy", state, config)
    assert reply.status_code == 400 and key in reply.text and "updated" in reply.text
