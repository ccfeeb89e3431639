"""Quantized weights as users have them, made ready for a fully connected layer."""

from ._checkpoint import Checkpoint
from ._quantize import quantize
from ._weights import QuantizedWeights

__all__ = ["Checkpoint", "QuantizedWeights", "quantize"]
