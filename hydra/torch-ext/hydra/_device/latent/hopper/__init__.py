"""Latent attention on Hopper, in Gluon: the wide kernel for many rows, and the narrow and the coded one for few."""
