"""The reorder kernels, best first."""

from .generic.reorder import ReorderGather, ReorderRef
from .generic.reorder_lines import ReorderLines
from .generic.transpose import ReorderTranspose
from .kernel import Kernel
from .problem import ReorderProblem

REORDER: tuple[Kernel[ReorderProblem], ...] = (
    ReorderLines(),
    ReorderTranspose(),
    ReorderGather(),
    ReorderRef(),
)
