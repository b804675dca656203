"""Tiny random models of many families: each gives eager attention's result.

Each attention layer must also have run on hydra, and none on SDPA. The docs' table of families lists just these.
"""

import re
from pathlib import Path

import pytest
import torch
from tiny_models import BLOCKS, adapter, assert_close, generate, shrink, tiny_prompts, transformers, twins
from tiny_models import device as device
from tiny_models import repo as repo

MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "bloom": {},
    "cohere2": MIXED,
    "deepseek_v3": {},  # Its values are narrower than its keys.
    "deepseek_v32": {},  # Each layer lists the keys that its indexer chose.
    "deepseek_v4": {"num_hidden_layers": 4},
    "diffllama": {},
    "doge": {},  # It has an attention interface of its own, and adds a learned bias to its mask.
    "falcon": {},
    "gemma": {},
    "gemma2": {},
    "gemma3_text": MIXED,
    "gemma4_text": {},  # Its global layers have a head dim of 512.
    "glm4": {},
    "glm_moe_dsa": {},
    "gpt2": {},
    "gpt_bigcode": {},
    "gpt_neox": {},
    "gpt_oss": {},
    "gptj": {},
    "granite": {},
    "inkling_text": {},  # It passes a position bias.
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "llama": {},
    "llama4_text": {},
    "minimax_m3_vl_text": BLOCKS,
    "mistral": {},
    "mixtral": {},
    "olmo3": MIXED,
    "opt": {},
    "phi": {},
    "phi3": {},
    "qwen2": {},
    "qwen3_moe": {},
    "qwen3_next": {"layer_types": ["linear_attention", "full_attention"]},
    "recurrent_gemma": {"num_hidden_layers": 4, "lru_width": 64},  # Its convolution reads the padding's outputs.
    "stablelm": {},
    "starcoder2": {},
}
ENCODERS = ["albert", "bert", "clip_text_model", "distilbert", "electra", "modernbert", "roberta"]
TRANSLATORS = ["bart", "m2m_100", "marian", "mt5", "pegasus", "t5", "t5gemma"]
IMAGE_ENCODERS = ["beit", "clip_vision_model", "dinov2", "pixtral", "siglip_vision_model", "vit"]
IMAGE = 95
WITH_IMAGES = {
    "gemma3": {"mm_tokens_per_image": 4, "image_token_index": IMAGE, "text_config": MIXED},
    "gemma4": {
        "image_token_id": IMAGE,
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": shrink(
            transformers.Gemma4VisionConfig(), {"pooling_kernel_size": 2, "position_embedding_size": 8}
        ),
    },
    "llama4": {
        "image_token_index": IMAGE,
        "vision_config": {
            "intermediate_size": 256,
            "projector_input_dim": 64,
            "projector_output_dim": 64,
            "vision_output_dim": 64,
        },
    },
    "llava": {"image_token_index": IMAGE},
    "minimax_m3_vl": {"image_token_index": IMAGE, "projector_hidden_size": 64, "text_config": BLOCKS},
    "mistral3": {"image_token_index": IMAGE},  # Its vision tower is Pixtral's.
    "paligemma": {"image_token_index": IMAGE, "projection_dim": 64, "vision_config": {"projection_dim": 64}},
    "qwen2_vl": {
        "image_token_id": IMAGE,
        "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    },
}
# These have attention code of their own, and take only the mask from hydra.
OWN_ATTENTION = ["bloom"]


@pytest.fixture(autouse=True)
def _no_sdpa(monkeypatch):
    def fail(*_, **__):
        pytest.fail("attention was left to SDPA")

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", fail)


def attends(module):
    """Whether this is the innermost module with such a name."""
    return [part for part in module.modules() if type(part).__name__.endswith("Attention")] == [module]


def prompts(device):
    return tiny_prompts(device, (0, 5, 18), tokens=20)


def padded_on_either_side(device):
    inputs = prompts(device)
    return inputs, inputs | {"attention_mask": inputs["attention_mask"].flip(1)}


def agree(models, **inputs):
    """At the padding too."""
    eager, ours = models
    attention, ran, served = adapter(ours.config._attn_implementation, "attention"), set(), set()
    run = attention.run
    hooks = [x.register_forward_hook(lambda module, *_: ran.add(module)) for x in ours.modules() if attends(x)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "run", lambda plan, module, *rest: served.add(module) or run(plan, module, *rest))
        assert_close(ours(**inputs)[0], eager(**inputs)[0])
    for hook in hooks:
        hook.remove()
    # SigLIP pools its patches with one query, in a module of torch that no `attn_implementation` reaches.
    ran = {module for module in ran if not isinstance(module, torch.nn.MultiheadAttention)}
    assert ran and served == (set() if ours.config.model_type in OWN_ATTENTION else ran)


def agree_in_generation(models, inputs):
    for cache in ("dynamic", "static"):
        expected, actual = (generate(model, inputs, tokens=3, cache_implementation=cache) for model in models)
        assert_close(actual, expected)


@pytest.mark.parametrize("kind", DECODERS)
@torch.no_grad()
def test_a_decoder(repo, device, kind):
    models, (left, right) = twins(kind, repo, device, **DECODERS[kind]), padded_on_either_side(device)
    ids, positions = left["input_ids"], torch.arange(20, device=device).expand(3, -1) % 11
    agree(models, input_ids=ids)
    agree(models, **right)
    agree(models, input_ids=ids, position_ids=positions, use_cache=False)
    agree_in_generation(models, left)
    agree_in_generation(models, {"input_ids": ids[:1, :4]})


@torch.no_grad()
def test_a_decoder_with_alibi(repo, device):
    models = twins("falcon", repo, device, alibi=True)
    for inputs in padded_on_either_side(device):
        agree(models, **inputs)


@pytest.mark.parametrize("kind", ENCODERS)
@torch.no_grad()
def test_an_encoder(repo, device, kind):
    models, (left, right) = twins(kind, repo, device, auto="AutoModel"), padded_on_either_side(device)
    agree(models, input_ids=left["input_ids"])
    agree(models, input_ids=left["input_ids"], position_ids=torch.arange(20, device=device).expand(3, -1) % 11)
    agree(models, **left)
    agree(models, **right)


@pytest.mark.parametrize("kind", TRANSLATORS)
@torch.no_grad()
def test_an_encoder_with_a_decoder(repo, device, kind):
    models = twins(kind, repo, device, auto="AutoModelForSeq2SeqLM", decoder_start_token_id=1)
    for inputs in padded_on_either_side(device):
        # With as many queries as keys, cross-attention looks like self-attention.
        agree(models, **inputs, decoder_input_ids=inputs["input_ids"].flip(1))
        agree(models, **inputs, decoder_input_ids=inputs["input_ids"][:, :7])
        agree_in_generation(models, inputs)


@pytest.mark.parametrize("kind", IMAGE_ENCODERS)
@torch.no_grad()
def test_an_image_encoder(repo, device, kind):
    agree(twins(kind, repo, device, auto="AutoModel"), pixel_values=torch.randn(2, 3, 32, 32, device=device))


@torch.no_grad()
def test_whisper(repo, device):
    models = twins("whisper", repo, device, auto="AutoModel")
    sound = torch.randn(3, 16, 40, device=device)
    agree(models, input_features=sound, decoder_input_ids=prompts(device)["input_ids"])


@pytest.mark.parametrize("kind", WITH_IMAGES)
@torch.no_grad()
def test_a_decoder_with_images(repo, device, kind):
    models = twins(kind, repo, device, auto="AutoModelForImageTextToText", **WITH_IMAGES[kind])
    inputs = tiny_prompts(device, (0, 3), tokens=30)
    inputs["input_ids"][:, 6 : 22 if kind in ("llava", "paligemma") else 10] = IMAGE
    marks = (inputs["input_ids"] == IMAGE).long()
    inputs["pixel_values"] = torch.randn(2, 3, 32, 32, device=device)
    if kind in ("qwen2_vl", "minimax_m3_vl"):
        inputs["pixel_values"] = torch.randn(32, 3 * 2 * 8 * 8, device=device)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 2, device=device)
    if kind in ("qwen2_vl", "gemma4"):
        inputs["mm_token_type_ids"] = marks
    if kind == "gemma4":
        inputs["pixel_values"] = torch.rand(2, 20, 3 * 8 * 8, device=device)
        places = [[x, y] for y in range(4) for x in range(4)] + [[-1, -1]] * 4
        inputs["image_position_ids"] = torch.tensor([places] * 2, device=device)
    elif kind == "mistral3":
        inputs["image_sizes"] = torch.tensor([[32, 32]] * 2, device=device)
    elif kind == "gemma3":
        inputs["token_type_ids"] = marks
    elif kind == "paligemma":
        inputs["token_type_ids"] = (torch.arange(30, device=device) >= 25).long().expand(2, -1)
    agree(models, **inputs)
    agree_in_generation(models, inputs)


def test_the_docs_list_the_families_of_this_sweep():
    page = Path(__file__).parents[1] / "docs/transformers-families.md"
    if not page.is_file():
        pytest.skip("kernel-builder does not copy the docs")
    rows = re.findall(r"(?m)^\| ([A-Z][^|]*) \| (`[^|]*) \|", page.read_text())
    swept = {
        "Decoders": [kind for kind in DECODERS if kind not in OWN_ATTENTION],
        "Decoders with attention code of their own": OWN_ATTENTION,
        "Decoders with images": WITH_IMAGES,
        "Encoders": ENCODERS,
        "Encoders with decoders": TRANSLATORS,
        "Image encoders": IMAGE_ENCODERS,
        "Speech": ["whisper"],
    }
    listed = {group: re.findall(r"`(\w+)`", kinds) for group, kinds in rows}
    assert listed == {group: sorted(kinds) for group, kinds in swept.items()}
