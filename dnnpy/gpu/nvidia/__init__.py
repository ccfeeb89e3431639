"""Kernels for nvidia devices."""

from ..kernel import Kernel
from ..problem import GemmProblem

GEMM: tuple[Kernel[GemmProblem], ...] = ()
