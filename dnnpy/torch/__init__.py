"""A stand-in for PyTorch's nn.Linear that runs on dnnpy, with float or quantized weights."""

from ._linear import Linear, replace_linears

__all__ = ["Linear", "replace_linears"]
