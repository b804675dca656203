"""Putting hydra's attention and mask functions under the name by which transformers is loading the kernel."""

from __future__ import annotations

import re
from types import FrameType

from transformers import __version__
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from . import batching
from .attention import attention
from .blocks import extend_indexer
from .latent_layers import extend_latent_layers
from .masks import make_mask

_names: set[str] = set()


def notice(caller: FrameType) -> None:
    """Register hydra's functions if `caller`, which is looking up `flash_attn_varlen_func`, is transformers' loader."""
    code = caller.f_code
    if "flash_attn_varlen_func" not in (*code.co_consts, *code.co_names):
        return  # The look-up comes from a guard of torch.compile, which has no frame of its own.
    name = caller.f_locals.get("attn_implementation")
    if code.co_name == "load_and_register_attn_kernel" and isinstance(name, str):
        register(name)
    elif not _names:
        raise RuntimeError(
            f"transformers {__version__} loads kernels in a way that hydra does not know, and would drop masks: "
            'update hydra, or write attn_implementation="sdpa"'
        )
    else:
        # The loader has registered its wrapper by now, and a model with an interface of its own would find that.
        for key in _names:
            ALL_ATTENTION_FUNCTIONS.register(key, attention)
            ALL_MASK_ATTENTION_FUNCTIONS.register(key, make_mask)


def register(name: str) -> None:
    name = name.removeprefix("paged|")
    refuse_flash(name)
    # A config can hold the prefix, with which transformers finds the attention function but would make no mask.
    for key in (name, f"paged|{name}"):
        # Assigned items outrank what the loader registers next, but a mask is made only for a registered name.
        ALL_ATTENTION_FUNCTIONS[key] = attention
        ALL_MASK_ATTENTION_FUNCTIONS[key] = make_mask
        ALL_MASK_ATTENTION_FUNCTIONS.register(key, make_mask)
    batching.register(name)
    extend_indexer()
    extend_latent_layers()
    _names.add(name)


def refuse_flash(name: str) -> None:
    if "flash" not in name:
        return
    repo = re.split("[@:]", name)[0]
    revision = name.partition(":")[0]
    if "flash" not in revision:
        advice = f'write attn_implementation="{revision}"'
    elif "flash" not in repo:
        advice = f'write attn_implementation="{repo}@COMMIT", with the hash of that revision'
    else:
        advice = 'download the kernel, set LOCAL_KERNELS=local/hydra=FOLDER and write attn_implementation="local/hydra"'
    raise ValueError(f'models leave out masks when a name such as {name!r} contains "flash", so for hydra {advice}')
