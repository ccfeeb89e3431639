"""The concat kernels, best first."""

from .concat_problem import ConcatProblem
from .generic.concat_mixed import ConcatMixed
from .generic.concat_ref import ConcatRef
from .generic.concat_runs import ConcatCpuFeatures, ConcatCpuLines
from .generic.concat_vectors import ConcatFeatures, ConcatLines
from .intel.concat_blocked import ConcatBlocked
from .kernel import Kernel

_COPIES = (ConcatCpuLines(), ConcatCpuFeatures(), ConcatLines(), ConcatFeatures())

CONCAT: tuple[Kernel[ConcatProblem], ...] = (
    ConcatBlocked(),
    *_COPIES,
    ConcatMixed(_COPIES),
    ConcatRef(),
)
