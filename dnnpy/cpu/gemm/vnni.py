"""The blocked CPU gemm on dot-product instructions: AMX, VNNI, AVX-512's bf16 and AVX2's bytes."""

import abc
import math
from collections.abc import Mapping
from typing import ClassVar

import attrs

from ..._codegen.kernel import Launch, require
from ..._codegen.problem import MINS, SUPER_SCALES, GemmProblem
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import RUNTIME, round_up
from ..._core.memory_desc import MemoryDesc
from .blocked import register_tile
from .tiles import WITHIN_BF16, Blocking, CpuGemm, has_nibble_words, has_runs, is_zen4, lanes

_BYTES, _NIBBLES = (DType.s8, DType.u8), (DType.s4, DType.u4)
X = {}
_SHORTEST_GROUP = 16
_LONGEST_QUANTIZED_GROUP = 128
"""Longer groups would let one outlier cost more activations their digits."""
_MOST_ROWS_IN_PLACE = 32


class _DotProductGemm(CpuGemm):
    lanes: ClassVar[int]
    packing: ClassVar[int] = 4
    """Values in a 32-bit word."""
    cpu_feature: ClassVar[str]
    features = frozenset((SUPER_SCALES, MINS))

    def is_emulated(self, facts: DeviceFacts) -> bool:
        is_native = self.cpu_feature in facts.cpu_features and lanes(facts) == self.lanes
        return facts.kind == "cpu" and not is_native

    def layouts(self, problem: GemmProblem, facts: DeviceFacts) -> Mapping[str, MemoryDesc]:
        return super().layouts(problem, self._widened(facts))

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        (_check_bytes if self.packing == 4 else _check_bf16)(problem)
        group = self._group(problem, 4096)
        require(
            group >= _SHORTEST_GROUP,
            f"groups of {problem.k_common_group} along K are no multiple of {_SHORTEST_GROUP}",
        )

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if self.packing == 2 and problem.rows <= 4:
            return f"M={problem.rows} does not repay packing the weights"
        return None

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        source.define(
            PACKING=self.packing,
            EMULATED=self.is_emulated(facts),
            SHORT_SUMS=self.cpu_feature == "avx2",
            SRC_IS_EXACT=_is_within_bf16(problem, "src"),
            WEIGHTS_ARE_EXACT=_is_within_bf16(problem, "weights"),
            QUANTIZES_SRC=self.packing == 4 and _quantizes_src(problem),
            INTEGER_ZEROS=_has_integer_zero_points(problem),
        )
        facts = self._widened(facts)
        blocking = self._blocking(source, problem, facts)
        source.define(
            HEIGHT=blocking.height,
            K_GROUP=self._group(problem, blocking.depth),
            WEIGHTS_BY_COLUMNS=has_runs(problem.weights, -2, facts),
        )
        return [blocking.launch(source, problem, "gemm_blocked")]

    @abc.abstractmethod
    def _blocking(
        self, source: Source[GemmProblem], problem: GemmProblem, facts: DeviceFacts
    ) -> Blocking:
        """It also defines the micro-kernel's constants."""

    def _group(self, problem: GemmProblem, depth: int) -> int:
        """The products that are summed before their parameters apply."""
        if self.packing == 4 and _quantizes_src(problem):
            depth = _LONGEST_QUANTIZED_GROUP
        return math.gcd(problem.k_common_group, depth)

    def _widened(self, facts: DeviceFacts) -> DeviceFacts:
        """An emulation has the instruction's lanes, whatever the CPU's are."""
        return attrs.evolve(facts, vector_width=self.lanes)


class _VectorGemm(_DotProductGemm):
    def _blocking(
        self, source: Source[GemmProblem], problem: GemmProblem, facts: DeviceFacts
    ) -> Blocking:
        # The instructions multiply unsigned bytes by signed ones.
        src, weights = problem.src.dtype, problem.weights.dtype
        is_src_signed = (src, weights) != (DType.u8, DType.s8)
        _define_signs(source, problem, is_src_signed, not is_src_signed)
        is_in_place = (
            self.packing == 4
            and problem.rows <= X.get("inplace", 32)
            and has_nibble_words(problem, facts)
            and (_quantizes_src(problem) or not _has_src_zeros(problem))
        )
        height, width = register_tile(problem.rows, facts)
        source.define(AMX=False, IN_PLACE=is_in_place, STEP_WORDS=2, WIDTH=width)
        if is_in_place:
            depth = 4096 if problem.k == RUNTIME else min(4096, round_up(problem.k, 512))
            depth = X.get("depth", depth)
            height = min(height, X.get("h", 4))
            rows = round_up(problem.rows, height)
            return Blocking(
                height=height, max_rows=rows, max_columns=2048, depth=depth, facts=facts
            )
        return Blocking(
            height=height,
            max_rows=X.get("mr", 384),
            max_columns=X.get("mc", 384),
            depth=X.get("pd", 128) * self.packing,
            facts=facts,
        )


class Avx512Vnni(_VectorGemm):
    name = "cpu:gemm:avx512_vnni"
    lanes, cpu_feature = 16, "avx512_vnni"


class AvxVnni(_VectorGemm):
    name = "cpu:gemm:avx_vnni"
    lanes, cpu_feature = 8, "avx_vnni"


class Avx512Bf16(_VectorGemm):
    name = "cpu:gemm:avx512_bf16"
    lanes, packing, cpu_feature = 16, 2, "avx512_bf16"

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if not is_zen4(facts):
            return "only AMD's CPUs multiply bf16 vectors faster than f32 ones"
        return super().drawback(problem, facts)


class Avx2Int8(_VectorGemm):
    name = "cpu:gemm:avx2_int8"
    lanes, cpu_feature = 8, "avx2"

    def check(self, problem: GemmProblem, facts: DeviceFacts) -> None:
        super().check(problem, facts)
        weights = problem.weights.dtype
        require(weights in _NIBBLES, f"weights are {weights}, which would overflow 16-bit sums")

    def _group(self, problem: GemmProblem, depth: int) -> int:
        return math.gcd(super()._group(problem, depth), 32)


class _Amx(_DotProductGemm):
    lanes = 16

    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        return f"M={problem.rows} leaves most of a tile empty" if problem.rows <= 4 else None

    def _blocking(
        self, source: Source[GemmProblem], problem: GemmProblem, facts: DeviceFacts
    ) -> Blocking:
        depth = 256 * self.packing  # A slice of the panel fits L1.
        signs = problem.src.dtype != DType.u8, problem.weights.dtype == DType.s8
        _define_signs(source, problem, *signs)
        letters = "".join("us"[is_signed] for is_signed in signs)
        source.define(
            AMX=True,
            IN_PLACE=False,
            WIDTH=2,
            STEP_WORDS=min(16, self._group(problem, depth) // self.packing),
            TILE_DOT='"tdpbf16ps"' if self.packing == 2 else f'"tdpb{letters}d"',
        )
        height = 16 if problem.rows <= 16 else 32
        return Blocking(height=height, max_rows=384, max_columns=512, depth=depth, facts=facts)


class AmxInt8(_Amx):
    name = "cpu:gemm:amx_int8"
    cpu_feature = "amx_int8"


class AmxBf16(_Amx):
    name = "cpu:gemm:amx_bf16"
    packing, cpu_feature = 2, "amx_bf16"


def _define_signs(
    source: Source[GemmProblem], problem: GemmProblem, src: bool, weights: bool
) -> None:
    """Whether the instruction reads each operand as signed, and what makes the operand so."""

    def bias(dtype: DType, is_signed: bool) -> int:
        return (dtype.startswith("s") - is_signed) << (dtype.bits - 1) if dtype.is_integer else 0

    source.define(
        SRC_SIGNED=src,
        WEIGHTS_SIGNED=weights,
        SRC_BIAS=f"({bias(problem.src.dtype, src)})",
        WEIGHTS_BIAS=bias(problem.weights.dtype, weights),
    )


def _quantizes_src(problem: GemmProblem) -> bool:
    return problem.fpmath == "s8" and not problem.src.dtype.is_integer


def _has_src_zeros(problem: GemmProblem) -> bool:
    return problem.src.dtype == DType.u8 or "src_zero_points" in problem.views


def _has_integer_zero_points(problem: GemmProblem) -> bool:
    view = problem.views.get("weights_zero_points")
    return view is not None and view.dtype.is_integer


def _check_bytes(problem: GemmProblem) -> None:
    src, weights = problem.src.dtype, problem.weights.dtype
    require(weights in _BYTES + _NIBBLES, f"weights are {weights}, not integers")
    if not _quantizes_src(problem):
        require(src in _BYTES, f"src is {src}, and only fpmath='s8' lets floats be quantized")
        require(problem.sums_integers, "a zero point is no integer, or weights have block scales")


def _check_bf16(problem: GemmProblem) -> None:
    require(not problem.sums_integers, "both operands are integers")
    require("weights_mins" not in problem.views, "weights have mins")
    for name in ("src", "weights"):
        require(
            problem.fpmath in ("bf16", "any") or _is_within_bf16(problem, name),
            f"bf16 would round {name}, of type {problem.views[name].dtype}, and fpmath forbids it",
        )


def _is_within_bf16(problem: GemmProblem, name: str) -> bool:
    """Whether bf16 holds each stored value less its zero point. It has the integers up to 256."""
    dtype, zero_points = problem.views[name].dtype, problem.views.get(f"{name}_zero_points")
    if not zero_points:
        return dtype in WITHIN_BF16 + _BYTES + _NIBBLES + (DType.f4_e2m1,)
    types = dtype, zero_points.dtype
    if not all(each in _BYTES + _NIBBLES for each in types):
        return False
    lows = [-(1 << (each.bits - 1)) if each.startswith("s") else 0 for each in types]
    highs = [low + (1 << each.bits) - 1 for low, each in zip(lows, types, strict=True)]
    return max(highs[0] - lows[1], highs[1] - lows[0]) <= 256
