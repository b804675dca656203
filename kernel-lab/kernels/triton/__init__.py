"""Each op in Triton. They have no gradients, and take CPU tensors only in the interpreter."""
