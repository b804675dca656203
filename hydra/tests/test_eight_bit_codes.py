"""The passes that make the codes of `precision="fp8"`, in the interpreter. The kernel that reads them has none."""

import pytest
import torch
from common.eight_bit import decoded, error_of, keep_codes
from common.loading import internal
from support import flip, pretend_gpu, random_qkv, starts


@pytest.fixture
def codes(kernel, interpreter, monkeypatch):
    pretend_gpu(kernel, monkeypatch.setattr, (9, 0), multiprocessors=4, shared_memory=232448)
    return keep_codes(kernel, monkeypatch.setattr, "hydra_eight_bit_forward")


@pytest.mark.parametrize(("dtype", "dim", "v_dim"), [(torch.bfloat16, 128, 64), (torch.float16, 64, 128)])
def test_the_codes_are_those_of_the_emulation(kernel, codes, dtype, dim, v_dim):
    emulation = internal(kernel, "_common.eight_bit.emulation")
    q, k, v = random_qkv("cpu", heads=5, kv_heads=5, queries=130, keys=300, dim=dim, dtype=dtype, v_dim=v_dim)
    k += 20
    k[0, 0, 257] -= 20
    k[0, 1, 200] *= 30
    k[0, 2, 4] = torch.nan  # The centre takes this key as a sample.
    v[0, 3, 299] = torch.inf
    v[0, 4, 129] *= 1000
    kernel.hydra(q, k, v, scale=-0.2, return_lse=True, precision="fp8")
    (buffers,) = codes
    irregular = (buffers.of_tiles < 0).view(5, 3, 2).nonzero().tolist()
    assert irregular == [[0, 2, 0], [1, 1, 0], [2, 0, 0], [3, 2, 1], [4, 1, 1]]
    regular = buffers.of_tiles > 0
    assert (buffers.of_keys[regular] == buffers.of_tiles[regular][:, None]).all()

    centre = emulation.centre_of(k[0][:, emulation.sample_positions(0, 300, k.device)])
    present = torch.ones(300, 1, dtype=torch.bool)
    our_q, our_k, our_v = (x.view(5, -1, x.shape[-1])[:, :300] for x in decoded(buffers))
    scores = our_q @ our_k.mT
    expected = emulation.round_queries(q[0], centre, -0.2) @ emulation.round_keys(k[0], centre, present).mT
    assert torch.equal(scores.isnan(), expected.isnan())
    assert (scores - expected).nan_to_num().abs().mean() < 1e-3
    values = torch.mul(*emulation.round_values(v[0], present))
    assert torch.equal(our_v.isnan(), values.isnan())
    assert error_of(our_v.nan_to_num(), values.nan_to_num()) < 1e-3


def test_packed_sequences_have_tiles_and_centres_of_their_own(kernel, codes):
    queries, keys = [3, 0, 140], [130, 5, 200]
    q, k, v = (flip(x)[0] for x in random_qkv("cpu", heads=2, kv_heads=1, queries=143, keys=335, dim=64))
    k[135:] += 20
    k[:27] = v[:27] = torch.nan  # The window hides these.
    offsets = starts(queries, "cpu"), starts(keys, "cpu")
    kernel.flash_attn_varlen_func(q, k, v, *offsets, 140, 200, window_size=(100, 0), precision="fp8")
    our_q, our_k, our_v = decoded(codes[0])
    for rows, first_key, first_tile, seen in ((slice(0, 3), 0, 0, slice(27, 130)), (slice(3, 143), 135, 3, slice(200))):
        own_k, own_v = (x[first_key:, 0][seen].double() for x in (k, v))
        scores = our_q[143:][rows] @ our_k[first_tile:].flatten(0, 1)[seen].T
        expected = q[rows, 1].double() @ own_k.T / 8
        assert error_of(scores - scores.mean(1, keepdim=True), expected - expected.mean(1, keepdim=True)) < 0.015
        assert (scores - expected).abs().max() < 0.1
        assert error_of(our_v[first_tile:].flatten(0, 1)[seen], own_v) < 0.03
