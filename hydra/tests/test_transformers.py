"""As transformers' `attn_implementation`. Release 5.17 takes `kernels` 0.16 only, so this needs its own environment.

The loader fetches the repo in HYDRA_REPO from the Hub, or else takes the build under test.
"""

import os

import pytest
import torch
from support import variant_under_test
from tiny_models import KINDS, tiny_model, tiny_prompts, transformers

if not transformers.utils.is_kernels_available() or not variant_under_test():
    pytest.skip("needs a build, and a release of `kernels` that transformers accepts", allow_module_level=True)


@pytest.fixture
def repo(monkeypatch):
    if "HYDRA_REPO" not in os.environ:
        monkeypatch.setenv("LOCAL_KERNELS", f"hub-kernels/hydra={variant_under_test()}")
    return os.environ.get("HYDRA_REPO", "hub-kernels/hydra")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def twins(kind, repo, device):
    """A tiny model on transformers' own attention, and the same on ours."""
    return [tiny_model(kind, name, device) for name in ("eager", repo)]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_gradients_equal_eager_ones(repo, device, kind, padded):
    inputs, results = tiny_prompts(device, (0, 13, 37) if padded else (0, 0, 0)), []
    for model in twins(kind, repo, device):
        logits = model(**inputs).logits[inputs["attention_mask"].bool()]
        logits.square().mean().backward()
        results.append((logits, {name: p.grad for name, p in model.named_parameters() if "attn" in name}))
    torch.testing.assert_close(results[1], results[0], rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_generation_gives_the_eager_logits(repo, device, kind, padded):
    inputs = tiny_prompts(device, (0, 13, 37) if padded else (0, 0, 0))
    options = {"max_new_tokens": 12, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.eval().generate(**inputs, **options).logits for model in twins(kind, repo, device))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def test_sequences_that_are_packed_by_their_positions(repo, device):
    eager, ours = twins("llama", repo, device)
    tokens, positions = torch.randint(3, 99, (1, 50), device=device), torch.arange(50, device=device)[None] % 30
    expected = torch.cat([eager(part).logits for part in tokens.split(30, 1)], 1)
    torch.testing.assert_close(
        ours(tokens, position_ids=positions, use_cache=False).logits, expected, rtol=1e-3, atol=1e-4
    )


def test_smollm2_says_what_it_does_with_sdpa(repo):
    name = os.environ.get("SMOLLM2", "HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["Why is the sky blue?", "Write a Python function that reverses a string, and explain how it works."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    answers = []
    for attention in ("sdpa", repo):
        options = {"dtype": torch.float32, "attn_implementation": attention, "allow_all_kernels": True}
        model = transformers.AutoModelForCausalLM.from_pretrained(name, **options)
        assert model.config._attn_implementation == attention
        answers.append(model.generate(**inputs, max_new_tokens=24, min_new_tokens=24, do_sample=False).tolist())
    assert answers[0] == answers[1]
