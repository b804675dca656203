"""The kernels of `ResidentCache`. A *KV row* is one KV head of one batch row."""
