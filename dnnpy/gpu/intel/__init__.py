"""Kernels on Intel's sub-group extensions and matrix engines."""

from ..._codegen.kernel import Kernel
from ..._codegen.problem import GemmProblem
from .gemm.slm import GemmSlm
from .gemm.tiled import GemmTiled
from .gemm.xmx import GemmXmx8, GemmXmx16, GemmXmx16Block2d

GEMM: tuple[Kernel[GemmProblem], ...] = (
    GemmXmx16Block2d(),
    GemmXmx16(),
    GemmXmx8(),
    GemmSlm(),
    GemmTiled(),
)
