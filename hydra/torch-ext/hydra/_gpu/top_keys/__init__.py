"""The host's side of `top_keys` on the GPU. `choose_top_keys` picks the family that scores."""
