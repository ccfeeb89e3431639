"""Kernels on Intel's sub-group extensions."""

from ..kernel import Kernel
from ..problem import GemmProblem
from .gemm_slm import GemmSlm
from .gemm_tiled import GemmTiled

GEMM: tuple[Kernel[GemmProblem], ...] = (GemmSlm(), GemmTiled())
