"""OpenCL kernels blocked for CPU devices. Internal; import `dnnpy`."""

from ..gpu.kernel import Kernel
from ..gpu.problem import GemmProblem
from .gemm_blocked import GemmBlocked
from .gemm_stream import GemmStream

GEMM: tuple[Kernel[GemmProblem], ...] = (GemmStream(), GemmBlocked())
