"""The kernels of `top_keys`: one scores the keys into scratch memory, and the others choose from those scores."""
