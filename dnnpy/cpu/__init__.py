"""OpenCL kernels blocked for CPU devices. Internal; import `dnnpy`."""

from .._codegen.attention_problem import AttentionProblem
from .._codegen.kernel import Kernel
from .._codegen.problem import GemmProblem
from .attention.kernels import CpuAmx, CpuAvx512Bf16, CpuBlocked, CpuDecode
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
ATTENTION: tuple[Kernel[AttentionProblem], ...] = (
    CpuDecode(),
    CpuAmx(),
    CpuAvx512Bf16(),
    CpuBlocked(),
)
