"""PyTorch's nn.Linear, attention and experts on dnnpy, with float or quantized weights."""

import importlib.util
from typing import Any

from . import _attention_interface
from ._attention import scaled_dot_product_attention
from ._experts import Experts
from ._linear import Linear, warm_up
from ._replace import replace_linears

__all__ = ["Experts", "Linear", "replace_linears", "scaled_dot_product_attention", "warm_up"]
if importlib.util.find_spec("transformers"):
    __all__ += ["DnnpyConfig"]
    _attention_interface.register()


def __getattr__(name: str) -> Any:
    """transformers is optional, and takes seconds to import."""
    if name != "DnnpyConfig":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._transformers import DnnpyConfig

    return DnnpyConfig
