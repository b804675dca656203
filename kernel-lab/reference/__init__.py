"""Each op in plain PyTorch: what it means, and the speed to beat."""
