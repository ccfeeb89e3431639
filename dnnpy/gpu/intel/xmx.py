"""What kernels that include xmx.h ask of a device, and the constants that it takes."""

from typing import Any, ClassVar

from ..._codegen.kernel import Kernel, P, require
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from .subgroups import require_subgroups

HALF_TYPES = (DType.f16, DType.bf16)
FRAGMENT_BITS = 256
"""Of one row of A, or one column of B."""

_MATRIX_ENGINE = "cl_intel_subgroup_matrix_multiply_accumulate"
_BLOCK_2D = "cl_intel_subgroup_2d_block_io"
_LOCAL_BLOCKS = "cl_intel_subgroup_local_block_io"
_THREADS_PER_UNIT = 8


class XmxKernel(Kernel[P]):
    lanes: ClassVar[int]
    uses_2d: ClassVar[bool] = False

    def is_emulated(self, facts: DeviceFacts) -> bool:
        return facts.kind == "cpu"

    def require_device(self, facts: DeviceFacts) -> None:
        require_subgroups(facts)
        needed = [_LOCAL_BLOCKS]
        if not self.is_emulated(facts):
            needed += [_MATRIX_ENGINE, *[_BLOCK_2D] * self.uses_2d]
        for extension in needed:
            require(extension in facts.extensions, f"{facts.name} lacks {extension}")
        # At another width the built-ins compile without a warning, to wrong code.
        require(
            self.is_emulated(facts) or facts.least_subgroup == self.lanes,
            f"the matrix engines of {facts.name} are {facts.least_subgroup} wide, not {self.lanes}",
        )

    def define_fragments(
        self,
        source: Source[Any],
        facts: DeviceFacts,
        types: tuple[DType, DType],
        *,
        rows: int = 8,
        large_grf: bool,
    ) -> None:
        """`types` are those of A and B, and `rows` is the height of a fragment of A."""
        a, b = types
        names = "_".join(dtype.replace("s8", "i8") for dtype in types)
        source.define(
            LANES=self.lanes,
            EMULATED=self.is_emulated(facts),
            A_TYPE=f"TYPE_{a}",
            B_TYPE=f"TYPE_{b}",
            OPERAND_BITS=a.bits,
            FRAGMENT_ROWS=rows,
            MATRIX_MAD=f"intel_sub_group_{names}_matrix_mad_k{FRAGMENT_BITS // a.bits}",
        )
        if large_grf and not self.is_emulated(facts):  # The CPU runtime refuses the option.
            source.build_option("-cl-intel-256-GRF-per-thread")


def resident_subgroups(facts: DeviceFacts, large_grf: bool) -> int:
    """How many fill the device. Twice the registers leave half the threads."""
    return facts.compute_units * _THREADS_PER_UNIT // (2 if large_grf else 1)


def holds_exactly(half: DType, dtype: DType) -> bool:
    """Whether every value of `dtype` is one of the 16-bit type `half`."""
    return dtype == half or (dtype.bits <= 8 and dtype != DType.e8m0)
