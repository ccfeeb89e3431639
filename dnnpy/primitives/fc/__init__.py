"""Fully connected layers, and the one-shot matmul."""

from .backward import FullyConnectedBackwardDataDesc, FullyConnectedBackwardWeightsDesc
from .forward import FullyConnectedDesc

__all__ = [
    "FullyConnectedBackwardDataDesc",
    "FullyConnectedBackwardWeightsDesc",
    "FullyConnectedDesc",
]
