"""The concat kernels, best first."""

from .concat_problem import ConcatProblem
from .generic.concat_ref import ConcatRef
from .kernel import Kernel

CONCAT: tuple[Kernel[ConcatProblem], ...] = (ConcatRef(),)
