"""Neighborhood attention on a grid that is cut across a process group."""
