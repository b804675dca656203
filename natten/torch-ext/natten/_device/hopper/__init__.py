"""natten's geometry for the warp-specialised pipelines in `_common.hopper`, and their entry points."""
