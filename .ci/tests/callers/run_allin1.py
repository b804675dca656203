"""allin1's model of musical structure, in training, which drops attention weights between the two unfused calls."""

import importlib.util
import sys

import torch
from judge import compare, plain_qkrpb, reference

# The package's __init__.py imports its audio pipeline, which the model does not need. So it is not run.
sys.modules["allin1"] = importlib.util.module_from_spec(importlib.util.find_spec("allin1"))
from allin1.config import Config, HarmonixConfig  # noqa: E402
from allin1.models import AllInOne  # noqa: E402

model = AllInOne(Config(data=HarmonixConfig(), depth=4)).train()


def logits(x):
    out = model(x)
    return torch.cat([out.logits_beat, out.logits_downbeat, out.logits_section, out.logits_function.flatten(1)], 1)


layers = [module for module in model.modules() if hasattr(module, "nattendav")]
compare(model, logits, (1, 4, 70, 81), layers, nattendqkrpb=plain_qkrpb, nattendav=reference.window_sums)
