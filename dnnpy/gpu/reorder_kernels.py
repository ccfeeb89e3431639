"""The reorder kernels, best first."""

from .generic.reorder import ReorderGather, ReorderRef
from .kernel import Kernel
from .problem import ReorderProblem

REORDER: tuple[Kernel[ReorderProblem], ...] = (ReorderGather(), ReorderRef())
