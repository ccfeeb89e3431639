"""OpenCL kernels blocked for CPU devices. Internal; import `dnnpy`."""

from .._codegen.kernel import Kernel
from .._codegen.problem import GemmProblem
from .gemm.blocked import GemmBlocked
from .gemm.stream import GemmStream

GEMM: tuple[Kernel[GemmProblem], ...] = (GemmStream(), GemmBlocked())
