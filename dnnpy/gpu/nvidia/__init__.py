"""Tensor-core kernels for NVIDIA GPUs, in OpenCL C with inline PTX."""

from ..kernel import Kernel
from ..problem import GemmProblem
from .decode import MmaDecode
from .mma import Mma
from .wgmma import Wgmma

GEMM: tuple[Kernel[GemmProblem], ...] = (MmaDecode(), Wgmma(), Mma())
