"""OpenCL kernels blocked for CPU devices. Internal; import `dnnpy`."""

from .._codegen.kernel import Kernel
from .._codegen.problem import GemmProblem
from .gemm import vnni
from .gemm.blocked import GemmBlocked
from .gemm.stream import GemmStream

GEMM: tuple[Kernel[GemmProblem], ...] = (
    vnni.AmxInt8(),
    vnni.AmxBf16(),
    vnni.Avx512Vnni(),
    vnni.Avx2Int8(),
    vnni.Avx512Bf16(),
    GemmStream(),
    GemmBlocked(),
)
