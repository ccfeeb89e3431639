"""Tensor-core kernels for NVIDIA GPUs, in OpenCL C with inline PTX."""

from ..._codegen.kernel import Kernel
from ..._codegen.problem import GemmProblem
from .gemm.decode import MmaDecode
from .gemm.mma import Mma
from .gemm.wgmma import Wgmma

GEMM: tuple[Kernel[GemmProblem], ...] = (MmaDecode(), Wgmma(), Mma())
