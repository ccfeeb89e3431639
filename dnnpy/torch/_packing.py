"""Reorders between plain tensors and packed bytes, on the device where they are."""

import functools

import torch

from .. import DType, MemoryDesc, ReorderDesc
from ._layout import Layout, layout_from, matrix_shape, plain_desc, preferred
from ._places import Call, Place
from ._weights import FLOATS, TORCH_TYPES, VALUES, Weights, carrier, is_block_format

ALIGNMENT = 16
"""Of the addresses that a primitive takes."""


def pack(
    place: Place, weights: Weights, dtype: DType, fpmath: str | None, experts: int = 0
) -> tuple[torch.Tensor, Layout]:
    descs = {}
    for name, tensor in weights.tensors.items():
        dims = (experts, tensor.shape[1], len(tensor) // experts) if experts else tensor.shape
        descs[name] = plain_desc(dims, weights.types[name])
    layout = preferred(layout_from(descs, weights), place.engine, dtype, fpmath)
    packed = weights.tensors[VALUES].new_zeros(layout.nbytes, dtype=torch.uint8)
    for name, desc in layout.descs.items():
        plain = aligned(weights.tensors[name])
        _reorder(place, plain, _carried(desc), packed[layout.offsets[name] :], desc)
    return packed, layout


def unpack(place: Place, packed: torch.Tensor, layout: Layout) -> Weights:
    tensors = {}
    for name, desc in layout.descs.items():
        tensors[name] = packed.new_empty(matrix_shape(desc), dtype=TORCH_TYPES[carrier(desc.dtype)])
        _reorder(place, packed[layout.offsets[name] :], desc, tensors[name], _carried(desc))
    return Weights(
        tensors, layout.types, layout.group_size, None, layout.super_group_size, layout.codebook
    )


def repack(place: Place, packed: torch.Tensor, old: Layout, new: Layout) -> torch.Tensor:
    if new is old:
        return packed
    result, packed = packed.new_zeros(new.nbytes), aligned(packed)
    for name, desc in old.descs.items():
        src, dst = packed[old.offsets[name] :], result[new.offsets[name] :]
        _reorder(place, src, desc, dst, new.descs[name])
    return result


def dequantize(
    place: Place, packed: torch.Tensor, layout: Layout, dtype: torch.dtype
) -> torch.Tensor:
    if is_block_format(layout):  # A reorder takes only scales and zero points.
        return unpack(place, aligned(packed), layout).dequantize().to(dtype)
    result, packed = (
        packed.new_empty((layout.outputs, layout.columns), dtype=dtype),
        aligned(packed),
    )
    if result.numel():
        parts = (packed.data_ptr() + offset for offset in layout.offsets.values())
        _dequantizer(place, layout, FLOATS[dtype])(packed, *parts, result.data_ptr())
    return result


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself, if a kernel can read it as a row-major one. Else a copy."""
    if tensor.is_contiguous() and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _carried(desc: MemoryDesc) -> MemoryDesc:
    return plain_desc(desc.dims, carrier(desc.dtype))


def _reorder(
    place: Place, src: torch.Tensor, old: MemoryDesc, dst: torch.Tensor, new: MemoryDesc
) -> None:
    if not new.nbytes:
        return
    if old == new:  # It saves compiling a program.
        dst, src = (tensor.view(-1).view(torch.uint8)[: new.nbytes] for tensor in (dst, src))
        dst.copy_(src)
    else:
        _reorderer(place, old, new)(src, src.data_ptr(), dst.data_ptr())


@functools.lru_cache(1024)
def _reorderer(place: Place, src: MemoryDesc, dst: MemoryDesc) -> Call:
    return place.bind(ReorderDesc(place.engine, src, dst).create(), {"src": src, "dst": dst})


@functools.lru_cache(1024)
def _dequantizer(place: Place, layout: Layout, dtype: DType) -> Call:
    descs = {name.replace(VALUES, "src"): desc for name, desc in layout.descs.items()}
    descs["dst"] = plain_desc(descs["src"].dims, dtype)
    descriptor = ReorderDesc(place.engine, descs["src"], descs["dst"], layout.attr("src"))
    return place.bind(descriptor.create(), descs)
