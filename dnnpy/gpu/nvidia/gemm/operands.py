"""How the tiled tensor-core kernels read src and weights: as they are, packed, or from a copy."""

import attrs

from ...._codegen.kernel import Refusal, require
from ...._codegen.problem import CODEBOOK, SUPER_SCALES, GemmProblem
from ...._codegen.source import Source
from ...._core.device_facts import DeviceFacts
from ...._core.dtypes import DType
from ...._core.extents import round_up
from .. import limits
from . import packed
from .images import padded_k

_BYTES = (DType.s8, DType.u8)
_FP8 = (DType.f8_e4m3, DType.f8_e5m2)
_EXACT_IN_HALF = (*_BYTES, *_FP8, DType.s4, DType.u4, DType.f4_e2m1)
_PTX_TYPES = {DType.f32: "tf32", DType.f8_e4m3: "e4m3", DType.f8_e5m2: "e5m2"}
_NAMES = ("src", "weights")
_FP8_BLOCK = 128
_LONGEST_EXACT_K = 2**15
"""Products of bytes are below 2^16, so this many of them fit s32."""


@attrs.frozen
class Operand:
    """A stack of matrices, each a row of 16-byte aligned lines."""

    name: str
    dtype: DType
    """What the tensor cores get."""
    is_transposed: bool = False
    """The lines run along M or N, not K."""
    is_copied: bool = False
    is_dequantized: bool = False
    """Its copy has the scales and zero points applied."""
    needs_images: bool = False
    """Patches whose channels are not in aligned runs of 16 bytes; see images.py."""
    padded_k: int = 0
    """For the weights of such patches, if that makes K longer."""

    @property
    def ptx_type(self) -> str:
        return _PTX_TYPES.get(self.dtype, self.dtype)

    @property
    def k_axis(self) -> int:
        return -1 if self.name == "src" else -2

    def lines(self, problem: GemmProblem) -> int:
        return problem.m if self.name == "src" else problem.n

    def copied_line(self, problem: GemmProblem) -> int:
        return round_up(self.padded_k or problem.k, max(8, 128 // self.dtype.bits))


@attrs.frozen
class Operands:
    src: Operand
    weights: Operand
    is_packed: bool
    scales_stages: bool = False
    """The sums of each stage are scaled, as fp8's blocks of 128 allow."""

    @property
    def has_byte_tokens(self) -> bool:
        return self.is_packed and self.element_bytes == 1

    @property
    def element_bytes(self) -> int:
        return self.src.dtype.bits // 8

    @property
    def is_fp8(self) -> bool:
        return self.src.dtype in _FP8


def choose_operands(problem: GemmProblem, facts: DeviceFacts, has_fp8: bool) -> Operands:
    """Raises Refusal where tensor cores would lose accuracy that the caller did not give up."""
    packed.require_tensor_cores(problem, facts)
    require("src_zero_points" not in problem.views, "src has zero points")
    require("src_reductions" not in problem.views, "src has precomputed reductions")
    packed.require_decodable(problem)
    if has_fp8 and _has_fp8_blocks(problem):
        src, weights = (_stored(problem, name, problem.views[name].dtype) for name in _NAMES)
        return Operands(src, weights, False, scales_stages=True)
    if packed.has_byte_tokens(problem):
        require(packed.is_packed(problem), f"weights are {problem.weights.desc.tag}: ask for 'any'")
        return Operands(
            _stored(problem, "src", problem.src.dtype), Operand("weights", DType.s8), True
        )
    src_type, weights_type = _operand_types(problem, has_fp8)
    limits.require_tensor_cores(facts, src_type)
    if (k := padded_k(problem)) != problem.k:
        weights = attrs.evolve(_operand(problem, "weights", weights_type), padded_k=k)
        weights = attrs.evolve(weights, is_copied=True, is_transposed=False)
        return Operands(_stored(problem, "src", src_type), weights, False)
    if packed.is_packed(problem) and problem.k_common_group % packed.SHORTEST_GROUP == 0:
        weights = Operand("weights", weights_type)
        return Operands(_operand(problem, "src", src_type, may_transpose=False), weights, True)
    src = _operand(problem, "src", src_type, may_transpose=not problem.is_ragged)
    return Operands(src, _operand(problem, "weights", weights_type), False)


def _has_fp8_blocks(problem: GemmProblem) -> bool:
    scales, group = problem.views.get("weights_scales"), problem.k_common_group
    return (
        all(problem.views[name].dtype in _FP8 for name in _NAMES)
        and problem.accumulation in ("relaxed", "any")
        and "weights_zero_points" not in problem.views
        and group > 0
        and group % _FP8_BLOCK == 0
        and not (scales and scales.varies(-1) and scales.groups[-1] % _FP8_BLOCK)
    )


def _operand_types(problem: GemmProblem, has_fp8: bool) -> tuple[DType, DType]:
    src, weights = problem.src.dtype, problem.weights.dtype
    is_grouped = {name: _is_grouped(problem, name) for name in ("src", "weights")}
    if src in packed.HALF_TYPES and weights in (src, *_EXACT_IN_HALF):
        require(not is_grouped["src"], f"src scales change every {problem.k_common_group} along K")
        require(weights != src or not is_grouped["weights"], f"{src} weights have grouped scales")
        return src, src
    if src == DType.f32 and weights in (src, *packed.HALF_TYPES, *_EXACT_IN_HALF):
        require(problem.fpmath != "strict", "src is f32, and fpmath='strict' does not allow tf32")
        return src, src
    if src in _EXACT_IN_HALF and weights in _EXACT_IN_HALF:
        if problem.sums_integers:
            require(not any(is_grouped.values()), "integer operands have groups or zero points")
            require(problem.k <= _LONGEST_EXACT_K, f"K={problem.k} could overflow s32")
            return (src if src in _BYTES else DType.s8), (
                weights if weights in _BYTES else DType.s8
            )
        if any(is_grouped.values()):
            # A power of two times these few bits is exact in bf16.
            grouped = [v for n, v in problem.views.items() if v.is_parameter and n[:3] != "dst"]
            require(all(v.dtype == DType.e8m0 for v in grouped), "grouped scales are not e8m0")
            return DType.bf16, DType.bf16
        # The fp8 tensor cores keep only about 14 bits of a sum.
        if (
            has_fp8
            and src in _FP8
            and weights in _FP8
            and problem.accumulation in ("relaxed", "any")
        ):
            return src, weights
        return DType.f16, DType.f16
    raise Refusal(f"tensor cores do not multiply {src} by {weights}")


def _is_grouped(problem: GemmProblem, name: str) -> bool:
    """Whether the operand's parameters cannot wait until after the sum."""
    return bool(problem.k_group(f"{name}_scales")) or f"{name}_zero_points" in problem.views


def _operand(problem: GemmProblem, name: str, dtype: DType, may_transpose: bool = True) -> Operand:
    if _is_grouped(problem, name):
        return Operand(name, dtype, is_copied=True, is_dequantized=True)
    return _stored(problem, name, dtype, may_transpose)


def _stored(problem: GemmProblem, name: str, dtype: DType, may_transpose: bool = True) -> Operand:
    """The operand's own values, with no parameter applied."""
    view, operand = problem.views[name], Operand(name, dtype)
    if view.patches:
        require(view.dtype == dtype, f"src is {view.dtype}, and its patches would need converting")
        return attrs.evolve(operand, needs_images=not view.is_aligned(-1, 128 // dtype.bits))
    if view.dtype == dtype:
        for along, across in (
            (operand.k_axis, -3 - operand.k_axis),
            (-3 - operand.k_axis, operand.k_axis),
        ):
            has_lines = view.stride(across) or view.extents[across] == 1
            if has_lines and view.stride(along) == 1 and view.is_aligned(along, 128 // dtype.bits):
                if along == operand.k_axis:
                    return operand
                if may_transpose and dtype.bits == 16:
                    return attrs.evolve(operand, is_transposed=True)
    return attrs.evolve(operand, is_copied=True)


def declare_operands(source: Source[GemmProblem], problem: GemmProblem, operands: Operands) -> None:
    """Defines X_POINTER, X_LINE_BYTES, X_MATRIX_BYTES(b) and X_TRANSPOSED, for X = A and B."""
    for letter, operand in (("A", operands.src), ("B", operands.weights)):
        _declare(source, problem, letter, operand)
    scales_weights = not (operands.weights.is_dequantized or operands.scales_stages)
    leaves_supers = False
    if operands.is_packed:
        scales = problem.views.get("weights_scales")
        has_levels = bool(problem.block_features - {CODEBOOK})
        is_inside = has_levels or bool(problem.k_group("weights_scales"))
        exact_scales = (problem.src.dtype, *[DType.e8m0] * (problem.src.dtype == DType.bf16))
        plain_zero = packed.folds_zero(problem) or "weights_zero_points" not in problem.views
        in_pairs = plain_zero and (not (scales and is_inside) or scales.dtype in exact_scales)
        in_pairs &= not has_levels
        leaves_supers = (
            problem.block_features == {SUPER_SCALES}
            and packed.scales_exactly(problem)
            and not problem.k_group("weights_super_scales")
        )
        in_pairs |= leaves_supers
        source.define(SCALES_IN_PAIRS=in_pairs, FOLDS_ZERO=in_pairs and packed.folds_zero(problem))
        scales_weights = not is_inside
    has_src_groups = bool(problem.k_group("src_scales"))
    patches = problem.src.patches
    outer = problem.views.get("weights_super_scales" if leaves_supers else "weights_scales")
    source.define(
        ROW_SCALES_VARY="src_scales" in problem.views
        and not problem.views["src_scales"].is_constant,
        COLUMN_SCALES_VARY=outer is not None and not outer.is_constant,
        COPIES_THROUGH_L1=bool(patches and patches[0].channels * operands.element_bytes % 32),
        PACKED=operands.is_packed,
        ELEMENT_BYTES=operands.element_bytes,
        SCALES_STAGES=operands.scales_stages,
        SCALES_SRC=not (operands.src.is_dequantized or operands.scales_stages or has_src_groups),
        SCALES_WEIGHTS=scales_weights,
        SUPER_SCALES_SUMS=leaves_supers,
    )


def _declare(
    source: Source[GemmProblem], problem: GemmProblem, letter: str, operand: Operand
) -> None:
    name, view = operand.name, problem.views[operand.name]
    if operand.is_copied:
        size = operand.dtype.bits // 8
        book_copy(source, problem, operand)
        pointer = f"{name}_copy_ptr"
        line = f"{source.expression(f'{name}_line', operand.copied_line)} * {size}L"
        matrix = f"(long)(b) * {'M' if name == 'src' else 'N'} * {letter}_LINE_BYTES"
        matrix = matrix if is_batched(problem, name) else "0"
    else:
        across = operand.k_axis if operand.is_transposed else -3 - operand.k_axis
        step = "(0, 1, 0)" if across == -2 else "(0, 0, 1)"
        pointer = f"{name}_ptr"
        line = f"{name}_offset{step} * {name}_bits / 8" if view.varies(across) else "16"
        matrix = f"{name}_offset(b, 0, 0) * {name}_bits / 8"
    source.define(
        **{
            f"{letter}_POINTER": f"((global const uchar*){pointer})",
            f"{letter}_LINE_BYTES": f"((long)({line}))",
            f"{letter}_MATRIX_BYTES(b)": f"({matrix})",
            f"{letter}_TRANSPOSED": f"{operand.is_transposed:d}",
        }
    )


def is_batched(problem: GemmProblem, name: str) -> bool:
    views = [view for key, view in problem.views.items() if key.startswith(name)]
    return any(view.varies(axis) for view in views for axis in range(len(view.extents) - 2))


def book_copy(source: Source[GemmProblem], problem: GemmProblem, operand: Operand) -> None:
    has_batch = is_batched(problem, operand.name)
    source.scratch(
        f"{operand.name}_copy",
        operand.dtype,
        lambda p: (p.batch if has_batch else 1) * operand.lines(p) * operand.copied_line(p),
    )
