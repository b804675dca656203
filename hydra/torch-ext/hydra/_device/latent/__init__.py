"""Attention on a latent cache, whose rows are the keys and the values of all heads."""
