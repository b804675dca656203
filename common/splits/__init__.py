"""What kernels need whose thread blocks split a sum."""
