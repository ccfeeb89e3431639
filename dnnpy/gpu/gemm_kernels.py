"""The gemm kernels, best first."""

from .. import cpu
from . import intel, nvidia
from .generic.gemm_ref import GemmRef
from .generic.gemm_tiled import GemmTiled
from .generic.gemv import Dot, Gemv
from .kernel import Kernel
from .problem import GemmProblem

GEMM: tuple[Kernel[GemmProblem], ...] = (
    *nvidia.GEMM,
    *cpu.GEMM,
    *intel.GEMM,
    Dot(),
    Gemv(),
    GemmTiled(),
    GemmRef(),
)
