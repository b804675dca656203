"""The public functions: hydra's own, and a file for each library whose signatures it takes."""
