"""The gemm kernels, best first."""

from .. import cpu
from . import intel, nvidia
from .generic.gemm_ref import GemmRef
from .kernel import Kernel
from .problem import GemmProblem

GEMM: tuple[Kernel[GemmProblem], ...] = (*nvidia.GEMM, *cpu.GEMM, *intel.GEMM, GemmRef())
