"""Turns an Attr into views: parameters, post-op operands, dropout and rounding."""

from collections.abc import Iterable, Iterator, Mapping

import attrs

from ..._codegen.view import View
from ..._core.dtypes import DType
from ..._core.errors import InvalidArguments, warn_once
from ..._core.extents import RUNTIME, Dims
from ..._core.memory_desc import MemoryDesc, with_dtype
from ..._core.tags import AXIS_LETTERS
from ...attrs.attr import WEIGHTS_ONLY, Attr, parameters
from ...attrs.post_ops import Binary, Prelu, Select, Sum, glu_of
from ...attrs.quant import Quant, check_mask, group_sizes, parameter_desc

Descs = Mapping[str, MemoryDesc]


def side_views(
    attr: Attr, views: Mapping[str, View], descs: Descs, quantized: Iterable[str], dst: str = "dst"
) -> dict[str, View]:
    """The views that `attr` adds to the main `views`, of which `quantized` may have parameters.

    An argument with a codebook is among them, to replace its main view.
    At execution `descs` holds the side tensors too, and they are checked against the real dims.
    """
    allowed = tuple(quantized)
    if glu_of(attr.post_ops) and "weights" not in allowed:
        raise InvalidArguments("post_ops[0] is a Glu, which is only for matmul and fc")
    sides = {}
    for name, field, argument, quant in parameters(attr):
        _check_taker(field, argument, allowed)
        sides[name] = _parameter_view(name, quant, views[argument], descs)
    for argument, codebook in attr.codebooks.items():
        _check_taker("codebooks", argument, allowed)
        if (dtype := views[argument].dtype) != DType.u4:
            raise InvalidArguments(f"codebooks[{argument!r}] needs u4 {argument}, not {dtype}")
        sides[argument] = attrs.evolve(views[argument], codebook=codebook)
    if any(quant.mode != "static" for *_, quant in parameters(attr)):
        _check_dynamic(attr, views[dst])
    sides.update(_post_op_views(attr, views[dst], descs))
    sides.update(_sum_scale_views(attr, views, views[dst]))
    sides.update(_random_views(attr, views[dst], descs))
    return sides


def _check_taker(field: str, argument: str, takers: tuple[str, ...]) -> None:
    if field == "precomputed_reductions" or field in WEIGHTS_ONLY:
        takers = ("weights" if field in WEIGHTS_ONLY else "src",) * ("weights" in takers)
    if argument not in takers:
        raise InvalidArguments(
            f"{field}[{argument!r}]: this primitive takes {field} for "
            f"{', '.join(takers) or 'no argument'}"
        )


def dst_mode(attr: Attr) -> str:
    return attr.scales["dst"].mode if "dst" in attr.scales else "static"


def broadcast_view(name: str, desc: MemoryDesc, extents: Dims) -> View:
    """A side tensor with the rank of `extents`, and each dim 1 or the same."""
    if len(desc.dims) != len(extents):
        raise InvalidArguments(f"{name} has dims {desc.dims}, but needs the rank of dst {extents}")
    for axis, (dim, extent) in enumerate(zip(desc.dims, extents, strict=True)):
        if dim not in (1, extent) and extent != RUNTIME:
            raise InvalidArguments(
                f"{name} has dims {desc.dims}: axis {axis} must be 1, or as in dst {extents}"
            )
    return View.of(name, desc, extents, takes_number=True)


def _operand_view(name: str, desc: MemoryDesc, dst: View) -> View:
    return broadcast_view(name, _in_layout_of(dst, desc), dst.extents)


def _in_layout_of(dst: View, desc: MemoryDesc) -> MemoryDesc:
    """Resolves `any` so that the tensor is read in the order in which dst is written."""
    is_vector = sum(extent != 1 for extent in desc.dims) <= 1
    if not desc.is_any or is_vector or len(desc.dims) != len(dst.desc.dims):
        return desc
    return MemoryDesc(desc.dims, desc.dtype, dst.desc.tag)


def _sized(name: str, expected: MemoryDesc, descs: Descs) -> MemoryDesc:
    desc = descs.get(name, expected)
    if desc.dims != expected.dims:
        raise InvalidArguments(f"{name} has dims {desc.dims}, but this call needs {expected.dims}")
    return desc


def _parameter_view(name: str, quant: Quant, owner: View, descs: Descs) -> View:
    dims = owner.desc.dims
    return View.of(
        name,
        _sized(name, parameter_desc(quant, name, dims), descs),
        owner.extents,
        group_sizes(quant, len(dims)),
        written=quant.mode != "static",
        is_parameter=True,
        takes_number=True,
    )


def _check_dynamic(attr: Attr, dst: View) -> None:
    quant, zero_point = attr.scales.get("dst", Quant()), attr.zero_points.get("dst")
    if zero_point and (quant.mode, zero_point.mode) != ("static", "static"):
        groups = [group_sizes(each, len(dst.extents)) for each in (quant, zero_point)]
        are_alike = zero_point.mask == quant.mask and groups[0] == groups[1]
        if not (are_alike and zero_point.mode == quant.mode and dst.dtype in ("u8", "u4")):
            raise InvalidArguments(
                f"dst_scales: mode={quant.mode!r} allows no dst zero point like this. Both need "
                f"mode='dynamic' and one mask and groups, and dst, which is {dst.dtype}, u8 or u4"
            )
    full = (1 << len(dst.extents)) - 1
    masks = (full, full >> 1) if quant.mode == "dynamic" else (full,)
    if quant.mode != "static" and quant.mask not in masks:
        wanted = " or, for one scale a row, ".join(map(str, masks))
        raise InvalidArguments(
            f"dst_scales: mode={quant.mode!r} needs mask={wanted}, not {quant.mask}"
        )
    if quant.mode == "dynamic" and dst.dtype.bits > 8:
        raise InvalidArguments(f"dst is {dst.dtype}, but mode='dynamic' is for 8 bits or fewer")
    if quant.mode == "dynamic_fp" and dst.dtype in ("s8", "u8"):
        message = (
            f"mode='dynamic_fp' makes scales of at least 0.125, so values near 1 get only a few of "
            f"{dst.dtype}'s levels. mode='dynamic' makes f32 scales that fit"
        )
        warn_once(UserWarning, message, message)


def _post_op_views(attr: Attr, dst: View, descs: Descs) -> Iterator[tuple[str, View]]:
    for index, post_op in enumerate(attr.post_ops):
        name = f"post_op_{index}"
        if isinstance(post_op, Binary | Select):
            yield name, _operand_view(name, descs.get(name, post_op.desc), dst)
        if isinstance(post_op, Select):
            name += "_cond"
            yield name, _operand_view(name, descs.get(name, post_op.cond), dst)
        elif isinstance(post_op, Prelu):
            desc = _sized(name, _prelu_desc(name, post_op.mask, dst.extents), descs)
            yield name, broadcast_view(name, desc, dst.extents)
        elif isinstance(post_op, Sum):
            dtype = post_op.dtype or dst.dtype
            if dtype.bits != dst.dtype.bits:
                raise InvalidArguments(
                    f"{name}: sum reads dst's bits as {dtype}, which is not the size of {dst.dtype}"
                )
            if post_op.scale:  # With scale 0 the old dst is not read, so its NaNs cannot leak.
                yield name, View.of(dst.argument, with_dtype(dst.desc, dtype))


def _sum_scale_views(
    attr: Attr, views: Mapping[str, View], dst: View
) -> Iterator[tuple[str, View]]:
    for index, post_op in enumerate(attr.post_ops):
        if isinstance(post_op, Sum) and post_op.scale == RUNTIME:
            name = f"post_op_{index}_scale"
            is_double = any(view.dtype == DType.f64 for view in views.values())
            desc = MemoryDesc((1,) * len(dst.extents), DType.f64 if is_double else DType.f32)
            yield name, broadcast_view(name, desc, dst.extents)


def _prelu_desc(name: str, mask: int, extents: Dims) -> MemoryDesc:
    check_mask(name, mask, extents)
    letters = AXIS_LETTERS[: len(extents)]
    dims = [extent if mask >> axis & 1 else 1 for axis, extent in enumerate(extents)]
    return MemoryDesc(dims, DType.f32, letters[:1] + letters[2:] + letters[1:2])


def _random_views(attr: Attr, dst: View, descs: Descs) -> Iterator[tuple[str, View]]:
    scalars: dict[str, DType] = {}
    if attr.dropout:
        scalars.update(dropout_probability=DType.f32, dropout_seed=DType.s64)
        if attr.dropout.use_offset:
            scalars.update(dropout_offset=DType.s64)
        if attr.dropout.mask:
            mask = descs.get("dropout_mask", attr.dropout.mask)
            if mask.dims != dst.extents:
                raise InvalidArguments(
                    f"dropout_mask has dims {mask.dims}, not dst's {dst.extents}"
                )
            yield "dropout_mask", View.of("dropout_mask", _in_layout_of(dst, mask), written=True)
    for argument in attr.rounding:
        if argument != dst.argument:
            raise InvalidArguments(f"rounding[{argument!r}]: this primitive writes {dst.argument}")
        scalars.update(rounding_seed=DType.s32)
    for name, dtype in scalars.items():
        yield name, broadcast_view(name, MemoryDesc((1,) * len(dst.extents), dtype), dst.extents)
