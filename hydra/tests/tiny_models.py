"""Models and prompts for the tests that need transformers. Importing this skips them where it is missing."""

import os
import sys

import pytest
import torch
from common.loading import variant_under_test

transformers = pytest.importorskip("transformers", minversion="5.27")

# Each of these replaces the default in every config and sub-config that has such a field.
SIZES = {
    64: "hidden_size d_model n_embd embed_dim dim intermediate_size intermediate_size_mlp ffn_dim d_ff hidden_dim "
    "encoder_ffn_dim decoder_ffn_dim dense_intermediate_size shared_intermediate_size out_hidden_size",
    99: "vocab_size vocab_size_per_layer_input",
    32: "moe_intermediate_size shared_expert_intermediate_size image_size",
    20: "max_source_positions",
    16: "head_dim d_kv kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim index_head_dim "
    "hidden_size_per_layer_input num_mel_bins linear_key_head_dim linear_value_head_dim",
    8: "sliding_window attention_chunk_size local_attention patch_size rotary_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads index_topk "
    "num_key_value_heads num_experts num_local_experts n_routed_experts linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers num_layers n_layer n_layers depth encoder_layers decoder_layers num_decoder_layers "
    "num_experts_per_tok eos_token_id",
    1: "n_group topk_group bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.2: "initializer_range init_std",  # Large enough for a wrong mask to show.
}
TINY = {name: value for value, names in SIZES.items() for name in names.split()}
GROUPED = {"num_key_value_heads": 2}
KINDS = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": GROUPED,
}
# MiniMax-M3 with a dense layer and a sparse one, which sees two blocks of keys.
BLOCKS = GROUPED | {
    "layer_types": ["full_attention", "indexed_attention"],
    "index_n_heads": 2,
    "index_block_size": 3,
    "index_topk_blocks": 2,
}
# These widths all differ, so that none can stand for another.
LATENT_WIDTHS = {"kv_lora_rank": 32, "qk_nope_head_dim": 24, "v_head_dim": 8, "index_head_dim": 64}
SHARED_INDICES = {"indexer_types": ["full", "shared"]}
LINEAR = {"layer_types": ["linear_attention", "full_attention"], "linear_head_dim": 8, "linear_num_heads": 2}
# The families with latent attention, by the name of their module in transformers, and what a tiny one changes.
LATENT = {
    "axk1": {},
    "axk2": {},
    "bailing_hybrid": LINEAR | {"num_expert_group": 1, "num_experts_per_token": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "dots3_note": {"layer_types": ["indexed_attention", "sliding_attention"], "per_layer_config": {}, "head_dim": 40},
    "glm4_moe_lite": {},
    "glm5_next": LINEAR
    | {"layer_types": ["linear_attention", "indexed_attention"], "qk_rope_head_dim": 0, "index_kpool": 2},
    "glm_moe_dsa": SHARED_INDICES,
    "hy_v4": SHARED_INDICES,
    "hy_v4_vl": SHARED_INDICES
    | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}},
    "kimi_linear": LINEAR | {"num_experts_per_token": 2},
    "longcat_flash": {"ffn_hidden_size": 32, "expert_ffn_hidden_size": 32, "moe_topk": 2, "zero_expert_num": 2},
    "minicpm3": {},
    "mistral4": {"head_dim": 40},
    "mistral_large4": {},
    "youtu": {},
}
WITH_VISION = ("dots3_note", "glm5_next", "hy_v4_vl", "mistral_large4")


def shrink(config, changes):
    fields = config.to_dict()
    sizes = {name: value for name, value in TINY.items() if isinstance(fields.get(name), (int, float))}
    sizes |= {"pad_token_id": 0} | changes
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            sizes[name] = {"model_type": part.model_type} | shrink(part, changes.get(name, {}))
    return sizes


def tiny_model(kind, attention, device, auto="AutoModelForCausalLM", **changes):
    """Always with the same weights, and in evaluation mode."""
    sizes = shrink(transformers.AutoConfig.for_model(kind), KINDS.get(kind, {}) | changes)
    config = transformers.AutoConfig.for_model(kind, **sizes)
    torch.manual_seed(0)
    with transformers.integrations.hub_kernels.allow_all_hub_kernels():
        model = getattr(transformers, auto).from_config(config, attn_implementation=attention, dtype=torch.float32)
    return model.to(device).eval()


def twins(kind, repo, device, **changes):
    """A tiny model on eager attention, and the same on hydra."""
    models = [tiny_model(kind, name, device, **changes) for name in ("eager", repo)]
    assert models[1].config._attn_implementation == repo
    return models


def latent_twins(kernel, family, device, **changes):
    """A tiny model with latent attention on eager attention, and the same after `use_in_transformers`."""
    kind = f"{family}_text" if family in WITH_VISION else family
    auto = "AutoModel" if family in (*WITH_VISION, "mistral4") else "AutoModelForCausalLM"
    changes = LATENT_WIDTHS | LATENT[family] | changes
    eager, ours = (tiny_model(kind, "eager", device, auto, **changes) for _ in range(2))
    return eager, kernel.use_in_transformers(ours)


def tiny_prompts(device, padding=(0, 13, 37), tokens=40):
    """Padded on the left."""
    mask = torch.arange(tokens) >= torch.tensor(padding)[:, None]
    ids = torch.randint(3, 90, mask.shape, generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, tokens=8, **options):
    """The logits of greedy decoding, `[B, tokens, vocabulary]`. Nothing is compiled unless `options` say how."""
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False, "num_beams": 1} | options
    options["disable_compile"] = "compile_config" not in options
    return torch.stack(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits, 1)


def adapter(repo, name):
    """A module of the adapter, in the copy of the kernel that transformers has loaded."""
    function = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS[repo]
    return sys.modules[f"{function.__module__.rpartition('.')[0]}.{name}"]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=2e-4)


@pytest.fixture
def repo(monkeypatch):
    """The repo in HYDRA_REPO, which the loader fetches from the Hub, or else a name for the build under test."""
    if not transformers.utils.is_kernels_available() or not variant_under_test():
        pytest.skip("needs a build, and a release of `kernels` that transformers accepts")
    if "HYDRA_REPO" not in os.environ:
        monkeypatch.setenv("LOCAL_KERNELS", f"hub-kernels/hydra={variant_under_test()}")
    return os.environ.get("HYDRA_REPO", "hub-kernels/hydra")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # Its rounding would magnify last bits.
    return request.param


@pytest.fixture
def expansions(monkeypatch):
    """A list that grows whenever a layer expands its latent cache. A hook on the projection would force that."""
    calls = []

    def noting_call(projection, x):
        if sys._getframe(1).f_code.co_name == "expand_kv":
            calls.append(x.shape)
        return torch.nn.Module.__call__(projection, x)

    monkeypatch.setattr(torch.nn.Linear, "__call__", noting_call)
    return calls
