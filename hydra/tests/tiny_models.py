"""Models and prompts for the tests that need transformers. Importing this skips them where it is missing."""

import pytest
import torch

transformers = pytest.importorskip("transformers", minversion="5.17")

TINY = {
    "vocab_size": 99, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "pad_token_id": 0,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "initializer_range": 0.2,
}  # fmt: skip
KINDS = {
    "llama": {},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 32},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def tiny_model(kind, attention, device, **changes):
    """Always with the same weights."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **TINY, **KINDS.get(kind, {}), **changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.set_attn_implementation(attention, allow_all_kernels=True)
    assert model.config._attn_implementation == attention
    return model.to(device)


def tiny_prompts(device, padding=(0, 13, 37)):
    mask = torch.arange(40, device=device) >= torch.tensor(padding, device=device)[:, None]
    return {"input_ids": torch.randint(3, 99, mask.shape, device=device), "attention_mask": mask.long()}
