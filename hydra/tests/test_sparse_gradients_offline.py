"""The backward kernels of `sparse_attention`, compiled for GPUs that are not there."""

import pytest
from common.offline import SHARED_MEMORY
from support import run_offline

# Hopper's kernel of products keeps a few addresses in local memory, and on Triton 3.7 that of scores spills 88 bytes.
MAX_SPILLED_BYTES = 128


@pytest.mark.parametrize("capability", [86, 90])  # The one with the least shared memory, and the tuned one.
def test_every_kernel_compiles_and_fits(kernel, capability):
    pytest.importorskip("triton")
    result = run_offline(kernel, "offline_sparse_gradients.py", capability)
    assert result["same_routes"]
    assert result["loaded"].pop("other sizes") == []
    for case, kernels in result["loaded"].items():
        specialised = [x for x in kernels if "hopper" in x["name"]]
        assert len(specialised) == (2 if capability == 90 and case not in ("fp32", "portable") else 0), case
        assert all(x["barriers"] and not x["barrier_faults"] for x in specialised), (case, specialised)
        assert any(x["name"].endswith("products") for x in kernels), case
        for entry in kernels:
            assert entry["shared"] <= SHARED_MEMORY[capability], (case, entry)
            assert entry["spilled"] <= MAX_SPILLED_BYTES, (case, entry)
            assert not entry["stray_atomics"], (case, entry)
            assert not entry.get("spoilt_descriptors"), (case, entry)
