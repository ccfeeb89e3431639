"""What each NVIDIA GPU, driver and runtime allows a kernel."""

from ..._codegen.kernel import P, require
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from . import ptx_edits

FIRST_SM, AMPERE, HOPPER = 75, 80, 90
_SHARED_PER_UNIT = {75: 64, 80: 164, 87: 164, 90: 228, 100: 228, 103: 228, 110: 228}
"""In KB. Other GPUs have 100."""
_RESERVED_SHARED = 1024
"""The driver's own, for each work-group."""
_LARGE_STATIC_SHARED = 227 * 1024
_ALIGNMENT_SLACK = 1024


def require_tensor_cores(facts: DeviceFacts, *dtypes: DType) -> None:
    require(facts.nvidia_sm >= FIRST_SM, f"{facts.name} is not an NVIDIA GPU of sm_75 or later")
    for dtype in {DType.bf16, DType.f32}.intersection(dtypes):
        require(facts.nvidia_sm >= AMPERE, f"the tensor cores of sm_75 do not multiply {dtype}")


def has_wgmma(facts: DeviceFacts) -> bool:
    """Whether the Hopper gemm can run. It makes its tensor maps by instructions of CUDA 12.3."""
    is_roomy = shared_limit(facts) > facts.local_memory
    return facts.nvidia_sm == HOPPER and is_roomy and facts.cuda_version >= (12, 3)


def require_wgmma(facts: DeviceFacts) -> None:
    require(facts.nvidia_sm == HOPPER, f"{facts.name} is not an NVIDIA Hopper GPU (sm_90)")
    require(
        shared_limit(facts) > facts.local_memory,
        f"under OpenCL, a driver before 580 gives it only {facts.local_memory} bytes of shared "
        "memory: use the CUDA runtime",
    )


def shared_per_unit(facts: DeviceFacts) -> int:
    return 1024 * _SHARED_PER_UNIT.get(facts.nvidia_sm, 100)


def shared_limit(facts: DeviceFacts, resident: int = 1) -> int:
    """The bytes that a work-group may take, if so many are to share a multiprocessor."""
    most = max(_static_limit(facts), facts.dynamic_shared)
    most = min(most, shared_per_unit(facts) // resident - _RESERVED_SHARED)
    return most - _ALIGNMENT_SLACK * (most > facts.local_memory)


def declare_shared(source: Source[P], facts: DeviceFacts, nbytes: int) -> ptx_edits.Edits:
    """Chooses the form of SHARED_ARRAY (ptx.h), and returns the edits that it needs."""
    is_dynamic = nbytes > _static_limit(facts)
    source.define(DYNAMIC_SHARED=is_dynamic)
    return (ptx_edits.SM90A,) * (nbytes > facts.local_memory and not is_dynamic)


def mma_instruction(facts: DeviceFacts, a: str, b: str) -> str:
    """MMA in ptx.h, for operands of these PTX types. Turing takes several smaller ones."""
    is_integer = a in (DType.s8, DType.u8)
    shape = "m16n8k32" if is_integer else "m16n8k8" if a == "tf32" else "m16n8k16"
    if facts.nvidia_sm < AMPERE:
        shape = "m8n8k16" if is_integer else "m16n8k8"
    sums = "s32" if is_integer else "f32"
    return f'"{shape}.row.col.{sums}.{a}.{b}.{sums}"'


def _static_limit(facts: DeviceFacts) -> int:
    """Only CUDA 13 assembles larger arrays, and only for sm_90a."""
    is_large = facts.nvidia_sm == HOPPER and facts.cuda_version >= (13, 0)
    return _LARGE_STATIC_SHARED if is_large else facts.local_memory
