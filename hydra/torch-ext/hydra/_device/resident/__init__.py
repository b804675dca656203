"""The kernels of `ResidentCache`. A *stream* is one KV head of one row."""
