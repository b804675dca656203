"""Latent attention on Hopper, in Gluon: one producer, and consumers for many rows or for few."""
