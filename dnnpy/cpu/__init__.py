"""OpenCL kernels blocked for CPU devices. Internal; import `dnnpy`."""

from ..gpu.kernel import Kernel
from ..gpu.problem import GemmProblem

GEMM: tuple[Kernel[GemmProblem], ...] = ()
