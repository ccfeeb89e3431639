"""The blocked CPU gemm on dot-product instructions: AMX, VNNI, AVX-512's bf16 and AVX2's bytes."""

import abc
import math
from collections.abc import Mapping
from typing import ClassVar

import attrs

from ..._codegen.kernel import Launch, require
from ..._codegen.problem import MINS, PATCHES, RAGGED, SUPER_SCALES, GemmProblem, row_bucket
from ..._codegen.source import Source
from ..._core.device_facts import DeviceFacts
from ..._core.dtypes import DType
from ..._core.extents import RUNTIME, round_up
from ..._core.memory_desc import MemoryDesc
from .blocked import register_tile
from .stream import multiplies_pairs, suits_stream
from .tiles import (
    WITHIN_BF16,
    Blocking,
    CpuGemm,
    has_nibble_words,
    has_runs,
    lacks,
    requested_lines,
)

_BYTES, _NIBBLES = (DType.s8, DType.u8), (DType.s4, DType.u4)
_SHORTEST_GROUP = 16
_LONGEST_QUANTIZED_GROUP = 128
"""Longer groups would let one outlier cost more activations their digits."""


class _DotProductGemm(CpuGemm):
    lanes: ClassVar[int]
    packing: ClassVar[int] = 4
    """Values in a 32-bit word."""
    cpu_feature: ClassVar[str]
    features = frozenset((SUPER_SCALES, MINS, PATCHES, RAGGED))

    def is_emulated(self, facts: DeviceFacts) -> bool:
        return lacks(facts, self.cpu_feature, self.lanes)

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

    def launches(self, problem: GemmProblem, facts: DeviceFacts) -> list[Launch]:
        source = Source(problem, facts)
        source.define(
            PACKING=self.packing,
            EMULATED=self.is_emulated(facts),
            SHORT_SUMS=self.cpu_feature == "avx2",
            src_within_bf16=_is_within_bf16(problem, "src"),
            weights_within_bf16=_is_within_bf16(problem, "weights"),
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
    def drawback(self, problem: GemmProblem, facts: DeviceFacts) -> str | None:
        if self._is_in_place(problem, facts) or not suits_stream(problem, facts):
            return None
        is_as_fast = self.packing == 2 and multiplies_pairs(problem, facts)
        if problem.rows <= 16 // self.packing or is_as_fast:
            return f"M={problem.rows} does not repay packing the weights"
        return None

    def _blocking(
        self, source: Source[GemmProblem], problem: GemmProblem, facts: DeviceFacts
    ) -> Blocking:
        # The instructions multiply unsigned bytes by signed ones.
        is_src_signed = (problem.src.dtype, problem.weights.dtype) != (DType.u8, DType.s8)
        _define_signs(source, problem, is_src_signed, not is_src_signed)
        is_in_place = self._is_in_place(problem, facts)
        height, width = register_tile(problem.rows, facts)
        source.define(AMX=False, IN_PLACE=is_in_place, STEP_WORDS=2, WIDTH=width)
        lines = requested_lines(problem, facts, (height, width), self.packing)
        source.define(REQUESTS=0 if is_in_place else lines)
        deepest = 4096 if is_in_place else 512 * self.packing
        depth = deepest if problem.k == RUNTIME else min(deepest, round_up(problem.k, 512))
        rows, columns = 24 * self.lanes, 2048 if 0 <= problem.k <= depth else 512
        if is_in_place:  # Packing src is all that a tile repeats, so it is low and wide.
            height = min(height, self.lanes // 2)  # Decoding takes registers too.
            rows, columns = min(row_bucket(problem.rows), 64), 2048
        return Blocking(height=height, max_rows=rows, max_columns=columns, depth=depth, facts=facts)

    def _is_in_place(self, problem: GemmProblem, facts: DeviceFacts) -> bool:
        """A zero point of src needs the sums of the weights, which come from packing them."""
        src = problem.src.dtype
        is_centred = src == DType.s8 and "src_zero_points" not in problem.views
        return (
            self.packing == 4
            and has_nibble_words(problem, self._widened(facts))
            and (is_centred or _quantizes_src(problem))
        )


class Avx512Vnni(_VectorGemm):
    name = "cpu:gemm:avx512_vnni"
    lanes, cpu_feature = 16, "avx512_vnni"


class Avx512Bf16(_VectorGemm):
    name = "cpu:gemm:avx512_bf16"
    lanes, packing, cpu_feature = 16, 2, "avx512_bf16"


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
        if problem.rows > 2 * self.packing or (
            self.packing == 2 and not suits_stream(problem, facts)
        ):
            return None
        return f"M={problem.rows} leaves most of a tile empty"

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
            REQUESTS=0,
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
