"""The concat kernels, best first."""

from ..._codegen.concat_problem import ConcatProblem
from ..._codegen.kernel import Kernel
from ...cpu.concat.runs import ConcatCpuFeatures, ConcatCpuLines
from ...gpu.generic.concat.chunks import ConcatChunks
from ...gpu.generic.concat.mixed import ConcatMixed
from ...gpu.generic.concat.ref import ConcatRef
from ...gpu.generic.concat.vectors import ConcatFeatures, ConcatLines
from ...gpu.intel.concat.blocked import ConcatBlocked

_COPIES = (ConcatCpuLines(), ConcatCpuFeatures(), ConcatLines(), ConcatFeatures())

CONCAT: tuple[Kernel[ConcatProblem], ...] = (
    ConcatBlocked(),
    *_COPIES,
    ConcatMixed(_COPIES),
    ConcatChunks(),
    ConcatRef(),
)
