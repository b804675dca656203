"""Decoding from a cache that is cut across a process group."""
