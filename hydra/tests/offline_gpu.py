"""What `test_offline.py` compiles and launches with no GPU. `common/offline.py` says how."""

import json
import random
import sys
from functools import partial
from itertools import product

import torch
from common.loading import internal, make_gpu, send_to_gpu_backend
from common.offline import both_routes, start
from support import flip, force_path, pretend_gpu, random_qkv, starts

# These targets compile every case: the one with the least shared memory, and the tuned one.
FULL_TARGETS = (86, 90)
# The other targets compile only these cases, which have the largest tiles and between them launch every kernel.
LARGEST_CASES = (
    "wide drafts",
    "wide prefill",
    "tf32 prefill",
    "wide training",
    "widest training",
    "packed training",
    "paged fp8 step",
    "mixed",
    "wide mixed",
    "merge_states",
    "resident",
    "wide resident",
)


def serve(kernel, requests, dim=128, page_size=16, fp8=False, dtype=torch.bfloat16, v_dim=None, **options):
    """Make a server's call for requests of (queries, keys). Nothing runs, so one page will do."""
    queries, keys = zip(*requests, strict=True)
    q = torch.empty(sum(queries), 32, dim, dtype=dtype)
    cache = torch.empty(1, page_size, 8, dim, dtype=torch.float8_e4m3fn if fp8 else dtype)
    table = torch.zeros(len(keys), -(-max(keys) // page_size), dtype=torch.int32)
    lengths = starts(queries, "cpu"), starts(keys, "cpu"), max(queries), max(keys)
    kernel.flash_attn_varlen_func(q, cache, cache[..., :v_dim], *lengths, causal=True, block_table=table, **options)


def compile_all(kernel, driver):
    """What was loaded for each of a spread of problems. Triton raises if one needs too much shared memory."""
    half, full = torch.bfloat16, torch.float32
    cases = {
        "decode": (1, 32, 8, 1, 128, half),
        "decode batch": (16, 32, 8, 1, 128, half),
        "decode odd batch": (17, 32, 8, 1, 128, half),
        "decode in pairs": (11, 32, 8, 1, 128, half),
        "decode many": (64, 32, 8, 1, 128, half),
        "prefill": (1, 8, 2, 8192, 128, half),
        "short prefill": (1, 8, 2, 500, 128, half),
        "narrow prefill": (1, 8, 2, 500, 8, torch.float16),
        "wide decode": (16, 32, 8, 1, 256, half),
        "wide drafts": (1, 32, 8, 16, 256, half),
        "widest decode": (16, 8, 4, 1, 512, half),
        "wide prefill": (1, 8, 2, 500, 256, half),
        "fp32 decode": (16, 32, 8, 1, 256, full),
        "fp32 drafts": (1, 32, 8, 16, 128, full),
        "fp32 prefill": (1, 8, 2, 500, 256, full),
    }
    found = {}

    def record(name, call):
        if driver.capability in FULL_TARGETS or name in LARGEST_CASES:
            call()
            found[name] = driver.loaded
            driver.loaded = []

    for name, (batch, heads, kv_heads, queries, dim, dtype) in cases.items():
        qkv = random_qkv("cpu", batch, heads, kv_heads, queries, queries + 64, dim, dtype)
        record(name, lambda qkv=qkv: kernel.hydra(*qkv))
        if dtype == full:
            torch.set_float32_matmul_precision("high")
            record(name.replace("fp32", "tf32"), lambda qkv=qkv: kernel.hydra(*qkv))
            torch.set_float32_matmul_precision("highest")
    record("prompt", lambda: kernel.hydra(*random_qkv("cpu", 1, 8, 2, 20, 20, 128)))
    options = {"sliding_window": 9, "sink_tokens": 2, "softcap": 5.0, "return_lse": True}
    options |= {"kv_lengths": torch.tensor([9]), "sink_logits": torch.zeros(4)}
    for queries in (1, 100):
        qkv = [x[..., 1:81] for x in random_qkv("cpu", queries=queries, dim=81)]
        record(f"unaligned {queries} with every option", lambda qkv=qkv: kernel.hydra(*qkv, **options))

    def train(function, *qkv):
        function(*(x.requires_grad_() for x in qkv)).sum().backward()

    for name, dim, dtype in (("training", 128, half), ("wide training", 256, half), ("fp32 training", 256, full)):
        qkv = random_qkv("cpu", 1, 8, 2, 500, 64, dim, dtype)
        record(name, lambda qkv=qkv: train(kernel.hydra, *qkv))
    scoring = {"attn_mask": torch.zeros(500, 64, requires_grad=True), "alibi_slopes": torch.ones(8)}
    widest = partial(kernel.hydra, **scoring, attention_chunk=99, dropout_p=0.1)
    record("widest training", lambda: train(widest, *random_qkv("cpu", 1, 8, 2, 500, 64, 512)))
    if driver.capability == 86:  # This takes long to compile, and only the least shared memory is in doubt.
        torch.set_float32_matmul_precision("high")
        record("widest fp32 training", lambda: train(kernel.hydra, *random_qkv("cpu", 1, 8, 2, 500, 64, 512, full)))
        torch.set_float32_matmul_precision("highest")
    cu, packed = torch.tensor([0, 64], dtype=torch.int32), [flip(x)[0] for x in random_qkv("cpu", queries=64, keys=64)]
    record("packed training", lambda: train(lambda *x: kernel.flash_attn_varlen_func(*x, cu, cu, 64, 64), *packed))

    q, k, v = map(flip, random_qkv("cpu", 16, 32, 8, 100, 16, 128))
    paged = {"cache_seqlens": torch.ones(16).int(), "block_table": torch.zeros(16, 1).int()}
    fp8 = [x.to(torch.float8_e4m3fn) for x in (k, v)]
    step = k[:, :1], v[:, :1], *torch.zeros(2, 16, 64)
    record("paged decode", lambda: kernel.flash_attn_with_kvcache(q[:, :1], k, v, **paged))
    record("paged fp8 step", lambda: kernel.flash_attn_with_kvcache(q[:, :1], *fp8, *step, **paged))
    record("paged fp8 prefill", lambda: kernel.flash_attn_with_kvcache(q, *fp8, **paged))
    driver.looks_for_strays = True
    record("mixed", lambda: serve(kernel, [(1, 40), (30, 30)]))
    record("wide mixed", lambda: serve(kernel, [(1, 40), (30, 30)], dim=256, page_size=48, fp8=True))
    record("odd mixed", lambda: serve(kernel, [(1, 40), (30, 30)], dim=21, fp8=True))
    if driver.capability == 90:
        record("narrow values", lambda: serve(kernel, [(30, 30)] * 2, dim=64, v_dim=32, fp8=True))
    driver.looks_for_strays = False
    record("invariant decode", lambda: kernel.flash_attn_with_kvcache(q[:, :1], k, v, batch_invariant=True))
    record("merge_states", lambda: kernel.merge_states(torch.zeros(3, 2, 4, 5, 64), torch.zeros(3, 2, 4, 5)))

    def reside(heads, dim, dtype, **options):
        q, k, v = random_qkv("cpu", 1, heads, 8, 1, 1, dim, dtype)
        cache = kernel.ResidentCache(1, 8, dim, 2**17, dtype=dtype, device="cpu", **options)
        cache.append(k, v)
        if options["budget"] > 144:
            cache._store.choose(q, 1.0)

    record("resident", lambda: reside(32, 128, half, budget=4096, offload=True))
    record("wide resident", lambda: reside(128, 256, full, budget=4096, page_size=256))
    record("ring", lambda: reside(8, 80, half, budget=144))
    return found


def compile_hopper(kernel, driver):
    """What the warp-specialised kernels' self-check loads, and then every other option that plans give them."""
    driver.looks_for_strays = True
    pairs = internal(kernel, "_gpu.choose")._SAMPLE(torch.device("cpu"))
    assert [ours.shape for ours, _ in pairs] == [portable.shape for _, portable in pairs]
    force_path(kernel, setattr, hopper=True)
    options = {"sliding_window": 90, "sink_tokens": 2, "softcap": 5.0}
    options |= {"kv_lengths": torch.tensor([9]), "sink_logits": torch.zeros(4)}
    kernel.hydra(*random_qkv("cpu", dim=256))
    kernel.hydra(*random_qkv("cpu", dim=192, v_dim=128), alibi_slopes=torch.ones(4), attention_chunk=99, dropout_p=0.1)
    kernel.hydra(*random_qkv("cpu", dim=64, dtype=torch.float16), **options)
    q, k, v = (flip(x) for x in random_qkv("cpu", queries=64, keys=256, dim=128))
    kernel.flash_attn_with_kvcache(q, k, v, k[:, :64].clone(), v[:, :64].clone(), cache_seqlens=9, causal=True)
    internal(kernel, "_gpu.hopper.plan").team_size = lambda problem, *_: problem.group
    cu, packed = (
        torch.tensor([0, 64], dtype=torch.int32),
        [flip(x)[0] for x in random_qkv("cpu", queries=64, keys=64, dim=96)],
    )
    kernel.flash_attn_varlen_func(*packed, cu, cu, 64, 64, softcap=5.0)
    kernel.flash_attn_varlen_func(*(x.requires_grad_() for x in packed), cu, cu, 64, 64).sum().backward()
    every_option = {"softcap": 5.0, "s_aux": torch.zeros(32), "return_attn_probs": True}
    serve(kernel, [(1, 40), (30, 30)], dim=256, page_size=1, dtype=torch.float16)
    serve(kernel, [(1, 40), (30, 30)], dim=64, page_size=48, fp8=True, **every_option)
    kernel.hydra(*random_qkv("cpu", dim=512))
    return [entry for entry in driver.loaded if "barriers" in entry]


def compile_eight_bit(kernel, driver):
    """What the self-check of `precision="fp8"` loads, then its other forms, and then e4m3 queries on pages."""
    driver.looks_for_strays = True
    internal(kernel, "_gpu.choose")._EIGHT_BIT_SAMPLE(torch.device("cpu"))
    cu = torch.tensor([0, 64], dtype=torch.int32)
    packed = [flip(x)[0] for x in random_qkv("cpu", queries=64, keys=64, dim=64, dtype=torch.float16)]
    options = {"seqused_k": cu[1:], "s_aux": torch.zeros(4), "return_attn_probs": True}
    kernel.flash_attn_varlen_func(*packed, cu, cu, 64, 64, precision="fp8", **options)
    force_path(kernel, setattr, hopper=True)
    for dim, page_size in ((128, 16), (64, 1)):
        serve_codes(kernel, [(30, 30)] * 2, dim, page_size)
    return [entry for entry in driver.loaded if entry["name"] != "hydra_attention"]


def serve_codes(kernel, requests, dim=128, page_size=16):
    """Make vLLM's call with e4m3 queries."""
    queries, keys = zip(*requests, strict=True)
    q = torch.empty(sum(queries), 32, dim, dtype=torch.float8_e4m3fn)
    cache = q.new_empty(1, page_size, 8, dim)
    descale = torch.ones(1).expand(len(keys), 8)
    kernel.vllm.flash_attn_varlen_func(
        q,
        cache,
        cache,
        max_seqlen_q=max(queries),
        cu_seqlens_q=starts(queries, "cpu"),
        max_seqlen_k=max(keys),
        seqused_k=torch.tensor(keys, dtype=torch.int32),
        causal=True,
        block_table=torch.zeros(len(keys), -(-max(keys) // page_size), dtype=torch.int32),
        **dict.fromkeys(("q_descale", "k_descale", "v_descale"), descale),
    )


def compile_hopper_training(kernel, driver):
    """What each form of the sweeps loads. The case with a mask comes nearest to filling the shared memory."""
    driver.looks_for_strays = True
    force_path(kernel, setattr, hopper=True)
    every_option = {"attn_mask": torch.zeros(1, 200), "alibi_slopes": torch.ones(4), "dropout_p": 0.1, "softcap": 5.0}
    found = {}
    for name, dim, v_dim, options in (
        ("frugal", 192, 128, {}),
        ("widest", 512, 512, {}),
        ("options", 72, 200, every_option),
    ):
        driver.loaded = []
        kernel.hydra(*(x.requires_grad_() for x in random_qkv("cpu", dim=dim, v_dim=v_dim)), **options).sum().backward()
        found[name] = [entry for entry in driver.loaded if "barriers" in entry]
    return found


def launch_routes(kernel, driver):
    """Return what the C launcher gets from both routes: for a decode, one with a merge, and both families' prefill."""
    pairs = []
    for *shape, hopper in ((1, 32, 8, 1, 2000, 0), (1, 32, 1, 2, 2000, 0), (1, 8, 2, 500, 500, 0), (1, 4, 2, 9, 9, 1)):
        force_path(kernel, setattr, hopper)
        call = partial(kernel.hydra, *random_qkv("cpu", *shape, dim=128), return_lse=bool(hopper))
        pairs.append(both_routes(kernel, driver, call))
    return pairs


def grow(kernel, driver):
    """How many kernels the first token loads, and how many all later ones do."""
    counts = []
    for heads, kv_heads in ((8, 8), (64, 1)):
        q, k, v = random_qkv("cpu", heads=heads, kv_heads=kv_heads, keys=600, dim=72)
        for lengths in ([1], range(600)):
            driver.loaded.clear()
            for keys in lengths:
                kernel.hydra(q, k[:, :, :keys], v[:, :, :keys])
                kernel.hydra(q, k[:, :, :keys].clone(), v[:, :, :keys].clone())
            counts.append(len(driver.loaded))
    return counts


def skip_compiling(kernel):
    """Make launches do nothing. Return a set that collects, for each, what the compiler would have been given."""
    needed = set()

    def load(launcher, *_, **__):
        needed.add((launcher._kernel, launcher._types, launcher.config))

    launcher = internal(kernel, "_common.launcher").Launcher
    launcher.load = launcher._run_through_triton = load
    return needed


def decode_unpacked(
    kernel, shape, queries=(1,), sliding_window=0, appends=False, indexed=False, kv_dtype=None, **options
):
    """Call `flash_attn_with_kvcache` on pages, at every small batch size and some large ones."""
    heads, kv_heads, dim = shape
    cache = torch.empty(1, 16, kv_heads, dim, dtype=kv_dtype or torch.bfloat16)
    for batch, tokens in product((*range(1, 140), *range(140, 2200, 37)), queries):
        q, new = (torch.empty(batch, tokens, each, dim, dtype=torch.bfloat16) for each in (heads, kv_heads))
        table = torch.zeros(batch, tokens + batch % 7 * 100, dtype=torch.int32)
        rows = torch.zeros(batch, dtype=torch.int32)
        options |= {"k": new, "v": new} if appends else {}
        options |= {"cache_seqlens": rows, "cache_batch_idx": rows if indexed else None, "block_table": table}
        kernel.flash_attn_with_kvcache(q, cache, cache, causal=True, window_size=(sliding_window - 1, 0), **options)


def late_imports(kernel, driver):
    """Return the modules of Triton that the first calls import. Two threads could deadlock on them."""
    internal(kernel, "_gpu")
    before = set(sys.modules)
    skip_compiling(kernel)
    kernel.warm_up(32, 8, 128, dtype=torch.bfloat16, device="cpu")
    return sorted(name for name in set(sys.modules) - before if name.startswith("triton"))


def warm_up_models(kernel, driver):
    """Return for each model how many kernels its unpacked calls need, and how many of those `warm_up` has missed."""
    needed = skip_compiling(kernel)
    models = [
        ((32, 8, 128), {}),
        ((28, 4, 128), {"appends": True, "indexed": True}),
        ((8, 1, 256), {"kv_dtype": torch.float8_e4m3fn}),
        ((8, 8, 20), {"batch_invariant": True}),
        ((32, 8, 128), {"batch_invariant": True, "num_splits": 1}),
        ((64, 8, 64), {"sliding_window": 128, "appends": True}),
        ((4, 1, 64), {"queries": (32,), "softcap": 100.0}),
        ((8, 2, 64), {"queries": (1, 4, 15)}),
    ]
    counts = []
    for shape, options in models:
        given = {name: value for name, value in options.items() if name != "num_splits"}
        kernel.warm_up(*shape, dtype=torch.bfloat16, device="cpu", **given)
        warm = set(needed)
        needed.clear()
        decode_unpacked(kernel, shape, **options)
        counts.append((len(needed), len(needed - warm)))
        needed.clear()
    return counts


def serve_batches(kernel, **options):
    generator = random.Random(0)
    for _ in range(150):
        decoding = [(1, generator.randint(1, 9000)) for _ in range(int(2 ** generator.uniform(0, 9)))]
        chunks = [(int(2 ** generator.uniform(0, 11)), 4096) for _ in range(generator.choice([0, 0, 1, 3]))]
        serve(kernel, decoding + chunks, **options)


def serve_in_fp8(kernel, driver):
    """Return how many kernels a stream of batches on an FP8 cache needs, and how many of those `warm_up` has missed."""
    needed = skip_compiling(kernel)
    kernel.warm_up(32, 8, 128, dtype=torch.bfloat16, kv_dtype=torch.float8_e4m3fn, queries=(), device="cpu")
    warm = set(needed)
    needed.clear()
    serve_batches(kernel, fp8=True)
    serve(kernel, [(4, 900)] * 5, fp8=True)
    return len(needed), len(needed - warm)


def serve_e4m3_queries(kernel, driver):
    """Return the same two counts for a server whose queries are in e4m3 too."""
    needed = skip_compiling(kernel)
    kernel.warm_up(32, 8, 128, dtype=torch.float8_e4m3fn, queries=(), device="cpu")
    warm = set(needed)
    needed.clear()
    for requests in ([(1, 900)] * 7, [(1, 900), (300, 2000)], [(4, 900)] * 5, [(1000, 1000)]):
        serve_codes(kernel, requests)
    return len(needed), len(needed - warm)


def serve_a_model(kernel, driver):
    """Return the kernels that a stream of batches loads, those that prompts do, and those of all after `warm_up`."""
    batches = partial(serve_batches, kernel)

    def prompts(**options):
        for tokens in (*range(2, 70), 100, 128, 200, 300, 1000, 9000):
            for batch in (1, 3, 40)[: 1 if tokens > 300 else 3]:
                qkv = (torch.empty(batch, heads, tokens, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
                kernel.hydra(*qkv, **options)

    def packed_prompts(**options):
        for lengths in ([2], [5, 60, 3], [200] * 40, [9000, 1]):
            qkv = (torch.empty(sum(lengths), heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
            kernel.flash_attn_varlen_func(*qkv, *2 * [starts(lengths, "cpu")], max(lengths), max(lengths), **options)

    def loads(*steps):
        driver.loaded.clear()
        for step in steps:
            step()
        return sorted(entry["name"] for entry in driver.loaded)

    cold = [loads(batches), loads(prompts)]
    kernel.warm_up(32, 8, 128, dtype=torch.bfloat16, return_lse=True, device="cpu")
    windowed = {"window_size": (500, 0), "return_attn_probs": True}
    unpacked = partial(decode_unpacked, kernel, (32, 8, 128), return_softmax_lse=True)
    packed = partial(packed_prompts, **windowed)
    return *cold, loads(partial(batches, **windowed), partial(prompts, return_lse=True), packed, unpacked)


def decode_on_a_fast_bus(kernel, driver):
    """The shared memory with which each kernel of a long decode is loaded on an H200, and then launched."""
    send_to_gpu_backend(kernel, setattr, make_gpu(kernel, (9, 0), 132, bandwidth=4.8e12))
    q = torch.empty(1, 32, 1, 128, dtype=torch.bfloat16)
    cache = torch.empty(1, 2, 8192, 128, dtype=torch.bfloat16)
    kernel.hydra(q, cache, cache)
    launched = [next(x[2] for x in launch if isinstance(x, tuple)) for launch in driver.launches]
    return {entry["name"]: entry["shared"] for entry in driver.loaded}, launched


def main(package, capability, shared_memory, *jobs):
    kernel, driver = start(package, capability, shared_memory)
    pretend_gpu(kernel, setattr, divmod(int(capability), 10), 132, int(shared_memory))
    if not {"serve_a_model", "serve_in_fp8", "serve_e4m3_queries", "warm_up_models", "late_imports"} & set(jobs):
        force_path(kernel, setattr, hopper=False)
    print(json.dumps([globals()[job](kernel, driver) for job in jobs]))


if __name__ == "__main__":
    main(*sys.argv[1:])
