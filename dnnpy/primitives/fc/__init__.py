"""Fully connected layers."""

from .backward import FullyConnectedBackwardDataDesc, FullyConnectedBackwardWeightsDesc
from .forward import FullyConnectedDesc

__all__ = [
    "FullyConnectedBackwardDataDesc",
    "FullyConnectedBackwardWeightsDesc",
    "FullyConnectedDesc",
]
