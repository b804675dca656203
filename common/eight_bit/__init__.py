"""Attention with both products on 8-bit tensor cores, which `precision="fp8"` asks for.

`formats` describes the rounding, and `emulation` does it in PyTorch. On a GPU, `quantise` makes the codes, `forward`
attends with them, `buffers` is their memory on the host's side, and `tuning` has those kernels' settings.
"""
