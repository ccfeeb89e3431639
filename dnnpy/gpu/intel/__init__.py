"""Kernels on Intel's sub-group extensions."""

from ..._codegen.kernel import Kernel
from ..._codegen.problem import GemmProblem
from .gemm.slm import GemmSlm
from .gemm.tiled import GemmTiled

GEMM: tuple[Kernel[GemmProblem], ...] = (GemmSlm(), GemmTiled())
