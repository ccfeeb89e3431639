"""Descriptors and attributes in the words of oneDNN's verbose lines."""

from collections.abc import Iterator, Mapping

from ..._core.extents import RUNTIME, format_dims
from ..._core.memory_desc import MemoryDesc, layout_of
from ...attrs.attr import Attr
from ...attrs.post_ops import Binary, Eltwise, Glu, PostOp, Prelu, Select
from ...attrs.quant import Quant

_SHORT_NAMES = {
    "weights": "wei",
    "bias": "bia",
    "diff_weights": "diff_wei",
    "diff_bias": "diff_bia",
}


def desc_text(name: str, desc: MemoryDesc, was_any: bool) -> str:
    properties = "a" * was_any + "p" * layout_of(desc).is_padded + "0" * bool(desc.offset0)
    strides = "" if layout_of(desc).is_dense or RUNTIME in desc.dims else format_dims(desc.strides)
    short = "src" if name.startswith("src_") else _SHORT_NAMES.get(name, name)
    return f"{short}:{desc.dtype}:{properties}:blocked:{desc.tag}:{strides}:f0"


def full_axes_mask(desc: MemoryDesc) -> int:
    return sum(1 << axis for axis, extent in enumerate(desc.dims) if extent != 1)


def attr_text(attr: Attr, multiple_sources: bool = False) -> str:
    return " ".join(f"attr-{field}" for field in _attr_fields(attr, multiple_sources))


def _attr_fields(attr: Attr, multiple_sources: bool) -> Iterator[str]:
    def quants_text(quants: Mapping[str, Quant]) -> str:
        source = "msrc" if multiple_sources else "src"
        return "+".join(
            _quant_text(_SHORT_NAMES.get(name, name.replace("src_", source)), quant)
            for name, quant in quants.items()
        )

    if attr.scratchpad != "library":
        yield f"scratchpad:{attr.scratchpad}"
    if attr.fpmath != "strict":
        yield f"fpmath:{attr.fpmath}"
    if attr.accumulation != "strict":
        yield f"acc-mode:{attr.accumulation}"
    if attr.rounding:
        modes = (f"{_SHORT_NAMES.get(name, name)}:{mode}" for name, mode in attr.rounding.items())
        yield f"rounding-mode:{'+'.join(modes)}"
    if attr.deterministic:
        yield "deterministic:1"
    if attr.scales:
        yield f"scales:{quants_text(attr.scales)}"
    if attr.zero_points:
        yield f"zero-points:{quants_text(attr.zero_points)}"
    if attr.precomputed_reductions:
        yield f"precomputed-reductions:{quants_text(attr.precomputed_reductions)}"
    for field in ("super_scales", "mins", "super_mins"):
        if quants := getattr(attr, field):
            yield f"{field.replace('_', '-')}:{quants_text(quants)}"
    for name, codebook in attr.codebooks.items():
        entries = ":".join(f"{entry:g}" for entry in codebook)
        yield f"codebooks:{_SHORT_NAMES.get(name, name)}:{entries}"
    if attr.post_ops:
        yield f"post-ops:{'+'.join(map(_post_op_text, attr.post_ops))}"
    if attr.dropout:
        tag = attr.dropout.mask.tag if attr.dropout.mask else "undef"
        yield f"dropout:{tag}:s64:{int(attr.dropout.use_offset)}:0"


def _quant_text(name: str, quant: Quant) -> str:
    groups = f":{format_dims(quant.groups)}" if quant.groups else ""
    mode = "" if quant.mode == "static" else f":{quant.mode}"
    return f"{name}:{quant.mask}:{quant.dtype}{groups}{mode}"


def _post_op_text(post_op: PostOp) -> str:
    if isinstance(post_op, Eltwise | Glu):
        numbers = f":{post_op.alpha:g}:{post_op.beta:g}".removesuffix(":0").removesuffix(":0")
        if isinstance(post_op, Glu) and post_op != Glu(post_op.alg, post_op.alpha, post_op.beta):
            numbers = f":{post_op.alpha:g}:{post_op.beta:g}:{post_op.limit:g}:{post_op.shift:g}"
        return f"{'glu' if isinstance(post_op, Glu) else 'eltwise'}_{post_op.alg}{numbers}"
    if isinstance(post_op, Binary):
        desc = post_op.desc
        tag = f":{desc.tag}" if sum(extent != 1 for extent in desc.dims) > 1 else ""
        return f"binary_{post_op.alg}:{desc.dtype}:{full_axes_mask(desc)}{tag}"
    if isinstance(post_op, Select):
        desc, cond = post_op.desc, post_op.cond
        return (
            f"binary_select:{desc.dtype}:{full_axes_mask(desc)}:{desc.tag}:{full_axes_mask(cond)}"
        )
    if isinstance(post_op, Prelu):
        return f"prelu:{post_op.mask}"
    scale = "*" if post_op.scale == RUNTIME else f"{post_op.scale:g}"
    fields = f"sum:{scale}:{post_op.zero_point:g}"
    if post_op.dtype:
        return f"{fields}:{post_op.dtype}"
    return fields if post_op.zero_point else fields.removesuffix(":0").removesuffix(":1")
