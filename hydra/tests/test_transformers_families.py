"""Tiny random models of many families: each gives eager attention's result."""

import pytest
import torch
from tiny_models import BLOCKS, assert_close, generate, tiny_prompts, twins
from tiny_models import device as device
from tiny_models import repo as repo

MIXED = {"layer_types": ["sliding_attention", "full_attention"]}
DECODERS = {
    "bloom": {},  # It has attention of its own, and uses only the mask.
    "cohere2": MIXED,
    "deepseek_v3": {},  # Its values are narrower than its keys.
    "deepseek_v32": {},  # Each layer makes a mask of the keys that its indexer chose.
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
    "llava": {"image_token_index": IMAGE},
    "paligemma": {"image_token_index": IMAGE, "projection_dim": 64, "vision_config": {"projection_dim": 64}},
    "qwen2_vl": {
        "image_token_id": IMAGE,
        "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    },
}


def prompts(device):
    return tiny_prompts(device, (0, 5, 18), tokens=20)


def padded_on_either_side(device):
    inputs = prompts(device)
    return inputs, inputs | {"attention_mask": inputs["attention_mask"].flip(1)}


def agree(models, **inputs):
    """At the padding too."""
    expected, actual = (model(**inputs)[0] for model in models)
    assert_close(actual, expected)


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
    inputs["input_ids"][:, 6 : 10 if kind in ("gemma3", "qwen2_vl") else 22] = IMAGE
    marks = (inputs["input_ids"] == IMAGE).long()
    inputs["pixel_values"] = torch.randn(2, 3, 32, 32, device=device)
    if kind == "qwen2_vl":
        inputs["pixel_values"] = torch.randn(32, 3 * 2 * 8 * 8, device=device)
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]] * 2, device=device), "mm_token_type_ids": marks}
    elif kind == "gemma3":
        inputs["token_type_ids"] = marks
    elif kind == "paligemma":
        inputs["token_type_ids"] = (torch.arange(30, device=device) >= 25).long().expand(2, -1)
    agree(models, **inputs)
    agree_in_generation(models, inputs)
