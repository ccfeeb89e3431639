"""Weights as users have them, made ready for a fully connected layer."""

from ._checkpoint import Checkpoint
from ._float_weights import FloatWeights
from ._gguf import from_gguf
from ._int32_formats import from_awq, from_compressed_tensors, from_gptq
from ._onnx import from_matmul_nbits
from ._quantize import quantize
from ._stack import stack
from ._weights import QuantizedWeights

__all__ = [
    "Checkpoint",
    "FloatWeights",
    "QuantizedWeights",
    "from_awq",
    "from_compressed_tensors",
    "from_gguf",
    "from_gptq",
    "from_matmul_nbits",
    "quantize",
    "stack",
]
