"""Tiles that an `attn_mask` hides whole are skipped, and no others."""

import gradient_checks
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_right, assert_right_flash, check, flip, force_schedule, paginate, random_qkv, reference


def as_kind(seen, kind):
    if kind == torch.bool:
        return seen
    return torch.randn(seen.shape, device=seen.device).masked_fill(~seen, -torch.inf).to(kind)


def patchy_mask(rng, device, *shape):
    """A few rectangles, from single entries to whole rows, so that most cells are hidden and some barely seen."""
    seen = torch.zeros(shape, dtype=torch.bool, device=device)
    for plane in seen.flatten(0, -3):
        for _ in range(rng.randint(0, 6)):
            query, key = (rng.randrange(size) for size in plane.shape)
            height, width = (rng.choice([1, 1, 40, 200, 5000]) for _ in range(2))
            plane[query : query + height, key : key + width] = True
    return seen


@pytest.mark.parametrize("kind", [torch.bool, torch.bfloat16])
@pytest.mark.parametrize("style", ["aligned", "windows", "sink tokens"])
def test_any_patchy_mask(kernel, blind_device, kind, style):
    device = blind_device
    dim, most, examples = (16, 300, 2) if device == "cpu" else (128, 900, 25)

    @settings(max_examples=examples)
    @given(st.randoms(use_true_random=True))
    def run(rng):
        torch.manual_seed(rng.randint(0, 999))
        queries, keys = rng.randint(65, most // 2), rng.randint(most // 2, most)
        options = {"is_causal": rng.random() < 0.5}
        if style == "aligned":
            keys -= keys % 16
        else:
            options["kv_lengths"] = torch.tensor([keys, rng.randint(0, keys)], device=device)
            options["sliding_window"] = rng.randint(1, most)
            options["sink_tokens"] = rng.randint(1, 100) if style == "sink tokens" else 0
        shape = rng.choice([1, 2]), rng.choice([1, 2]), rng.choice([1, queries, queries]), keys
        mask = as_kind(patchy_mask(rng, device, *shape), kind)
        qkv = random_qkv(device, 2, 2, 1, queries, keys, dim)
        check(kernel, *qkv, attn_mask=mask, **options)
        gradient_checks.check(kernel, *qkv, **{"attn_mask" if kind == torch.bool else "bias": mask}, **options)

    run()


@pytest.mark.parametrize(("kind", "softcap"), [(torch.bool, None), (torch.bfloat16, 4.0)])
def test_neither_pass_reads_deep_into_a_hidden_band(kernel, blind_device, kind, softcap):
    """NaN shows what was read. A tile that touches a seen cell ends less than 192 tokens from it."""
    dim = 16 if blind_device == "cpu" else 128
    qkv = random_qkv(blind_device, 1, 1, 1, queries=464, keys=464, dim=dim)
    seen = torch.ones(464, 464, dtype=torch.bool, device=blind_device)
    seen[16:448] = seen[:, 16:448] = False
    mask, weights = as_kind(seen, kind), [torch.randn_like(qkv[0])]
    options = {"attn_mask": mask, "is_causal": False, "softcap": softcap}
    expected = gradient_checks.gradients(lambda *x: reference(*x, **options), [x.double() for x in qkv], weights)
    spoilt = [x.clone() for x in qkv]
    for x in spoilt:
        x[:, :, 208:256] = torch.nan
    assert_right(kernel.hydra(*spoilt, return_lse=True, **options), *qkv, **options)
    actual = gradient_checks.gradients(lambda *x: [kernel.hydra(*x, **options)], spoilt, weights)
    gradient_checks.assert_gradients(actual, expected, torch.bfloat16)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("page_size", [0, 16])
def test_decoding_skips_a_hidden_band(kernel, triton_device, monkeypatch, splits, page_size):
    force_schedule(kernel, monkeypatch, splits=splits)
    q, k, v = map(flip, random_qkv(triton_device, 2, 2, 1, queries=2, keys=800, dim=16))
    mask = torch.rand(2, 1, 2, 800, device=triton_device) < 0.5
    mask[..., 100:600] = False
    caches, options = [k.clone(), v.clone()], {}
    for cache in caches:
        cache[:, 300:400] = torch.nan
    if page_size:
        caches, options["block_table"] = paginate(caches, page_size)
    lengths = torch.tensor([790, 650], dtype=torch.int32, device=triton_device)
    options |= {"cache_seqlens": lengths, "cache_leftpad": lengths * 0 + 70, "return_softmax_lse": True}
    result = kernel.flash_attn_with_kvcache(q, *caches, attn_mask=mask, causal=True, **options)
    assert_right_flash(result, q, k[:, 70:], v[:, 70:], attn_mask=mask[..., 70:], kv_lengths=lengths - 70)


@pytest.mark.parametrize("long_dim", [2, 3])
def test_lone_entries_far_apart(kernel, blind_device, long_dim):
    """More cells lie between them than any kernel searches at once."""
    if blind_device == "cpu" and long_dim == 2:
        pytest.skip("the interpreter would take too long over so many queries")
    shape = [1, 2, 80, 80]
    shape[long_dim] = 20_000
    seen = torch.zeros(shape, dtype=torch.bool, device=blind_device)
    for head, (along, across) in enumerate([([0, 17_023, 19_999], 79), ([4_096], 0)]):
        seen[0, head].movedim(long_dim - 2, 0)[along, across] = True
    qkv = random_qkv(blind_device, 1, 2, 1, *shape[2:], dim=16 if blind_device == "cpu" else 128)
    check(kernel, *qkv, attn_mask=seen, is_causal=False)
    if blind_device != "cpu":
        gradient_checks.check(kernel, *qkv, attn_mask=seen, is_causal=False)


def test_a_search_from_within_a_cell_reaches_the_last_one(kernel, triton_device):
    """The window starts at key 10, and the only keys that are seen come after 256 whole cells."""
    qkv = random_qkv(triton_device, 1, 1, 1, keys=16_390, dim=16)
    check(kernel, *qkv, attn_mask=torch.arange(16_390, device=triton_device) >= 16_384, sliding_window=16_380)


@pytest.mark.gpu
def test_a_mask_on_hoppers_kernels_with_left_padding(kernel, gpu_path):
    q, k, v = map(flip, random_qkv("cuda", 2, queries=200, keys=700, dim=128))
    mask = torch.rand(2, 1, 200, 700, device="cuda") < 0.5
    mask[..., 200:450] = False
    lengths = torch.tensor([700, 555], dtype=torch.int32, device="cuda")
    options = {"cache_seqlens": lengths, "cache_leftpad": lengths * 0 + 70, "return_softmax_lse": True}
    result = kernel.flash_attn_with_kvcache(q, k, v, attn_mask=mask, causal=True, **options)
    assert_right_flash(result, q, k[:, 70:], v[:, 70:], attn_mask=mask[..., 70:], kv_lengths=lengths - 70)
