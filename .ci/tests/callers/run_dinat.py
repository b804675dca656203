"""transformers' DiNAT. A release whose call is wrong must raise, and then this prints where."""

import traceback
from pathlib import Path

import transformers
from judge import compare, plain_qkrpb, reference
from transformers.models.dinat import modeling_dinat

# The published models' window and head dim. DiNAT itself pads the second stage, whose grid is 8 x 10.
stages = {"depths": [2, 2], "num_heads": [2, 4], "dilations": [[1, 2], [1, 2]]}
config = transformers.DinatConfig(embed_dim=64, kernel_size=7, initializer_range=0.1, num_labels=10, **stages)
model = transformers.DinatForImageClassification(config).eval()

print(transformers.__version__, end=" ")
try:
    plain = {"natten2dqkrpb": plain_qkrpb, "natten2dav": reference.window_sums}
    compare(model, lambda x: model(x).logits, (2, 3, 64, 80), [modeling_dinat], **plain)
except ValueError as error:
    frames = [Path(frame.filename).parts for frame in traceback.extract_tb(error.__traceback__)]
    print(f"raises in {'natten' if 'natten' in frames[-1][-3:] else frames[-1][-1]}: {error}")
