"""What `test_latent_offline.py` compiles and launches with no GPU. `common/offline.py` says how.

python offline_latent.py PACKAGE CAPABILITY FAMILY CASE...
"""

import json
import sys
from functools import partial

import torch
from common.offline import SHARED_MEMORY, both_routes, start
from support import force_path, pretend_gpu


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


ints = partial(zeros, dtype=torch.int32)
codes = partial(zeros, dtype=torch.uint8)


def dense(kernel, heads, batch=4, pages=128):
    inputs = zeros(batch, 1, heads, 576), zeros(pages, 64, 1, 576), ints(batch, pages), ints(batch)
    return partial(kernel.flash_mla_with_kvcache, *inputs, 512, None)


def packed(kernel, heads):
    q, cache = zeros(5, heads, 576), zeros(9, 16, 1, 576)
    inputs = q[..., 512:], cache[..., 512:], cache[..., :512], 3, ints(4), 1024
    return partial(
        kernel.vllm.flash_attn_varlen_func, *inputs, seqused_k=ints(3), block_table=ints(3, 64), q_v=q[..., :512]
    )


def v32(kernel, heads):
    inputs = zeros(4, 2, heads, 576), codes(4, 64, 1, 656), None, None, 512, None
    return partial(kernel.flash_mla_with_kvcache, *inputs, is_fp8_kvcache=True, indices=ints(4, 2, 2048))


def v4(kernel, heads):
    inputs = zeros(4, 2, heads, 512), codes(4, 64, 1, 584), None, None, 512, None
    options = {"indices": ints(4, 2, 128), "topk_length": ints(4), "attn_sink": zeros(heads, dtype=torch.float32)}
    options |= {"extra_k_cache": codes(4, 2, 1, 584), "extra_indices_in_kvcache": ints(4, 2, 512)}
    return partial(kernel.flash_mla_with_kvcache, *inputs, is_fp8_kvcache=True, **options)


def prefill(kernel, heads):
    q = zeros(1, heads, 576).expand(8192, -1, -1)
    return partial(kernel.flash_mla_sparse_fwd, q, zeros(9, 1, 576), ints(8192, 1, 64), 0.1)


def widest(kernel, heads, dtype=torch.bfloat16):
    q = zeros(1, heads, 640, dtype=dtype).expand(8192, -1, -1)
    return partial(kernel.sparse_attention, q, zeros(9, 640, dtype=dtype), ints(8192, 64))


def write(kernel, width):
    return partial(kernel.write_latent_cache, codes(4, 64, 1, width), zeros(3, 576 if width == 656 else 512), ints(3))


CASES = {function.__name__: function for function in (dense, packed, v32, v4, prefill, widest, write)}
CASES |= {"fp32": partial(widest, dtype=torch.float32), "resized": partial(dense, batch=37, pages=3)}


def main(package, capability, family, *cases):
    """A case is a name and a number, such as `dense-16`."""
    shared_memory = SHARED_MEMORY[int(capability)]
    kernel, driver = start(package, capability, shared_memory)
    pretend_gpu(kernel, setattr, divmod(int(capability), 10), 132, shared_memory)
    force_path(kernel, setattr, hopper=family == "hopper")
    found = {}
    for case in cases:
        name, _, number = case.partition("-")
        call = CASES[name](kernel, int(number))
        driver.loaded = []
        through_triton, direct = both_routes(kernel, driver, call)
        found[case] = {"loaded": driver.loaded, "launches": len(direct), "same_routes": through_triton == direct}
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
