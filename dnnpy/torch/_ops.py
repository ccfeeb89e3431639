"""The operators `torch.ops.dnnpy.linear` and `torch.ops.dnnpy.dequantize`.

Exported programs hold their arguments, so a change needs a new version of the layout's text.
"""

import functools
import math
from typing import Any

import torch

from .. import DType, InvalidArguments, MemoryDesc, Primitive
from ..post_ops import Glu
from . import _packing
from ._layout import Layout, parse
from ._packing import aligned
from ._places import Call, Place, place_of
from ._weights import float_type

_library = torch.library.Library("dnnpy", "DEF")
_LINEAR = "(Tensor input, Tensor packed, Tensor? bias, str layout, int stream) -> Tensor"
_DEQUANTIZE = "(Tensor packed, str layout, ScalarType dtype, int stream) -> Tensor"


def linear(
    input: torch.Tensor, packed: torch.Tensor, bias: torch.Tensor | None, layout: str, stream: int
) -> torch.Tensor:
    """All that can be checked by shape, type and device is checked once, in `_bound`."""
    call, shape, offsets = _bound(
        layout,
        stream,
        (input.shape, input.dtype, input.device),
        (packed.shape, packed.dtype, packed.device),
        None if bias is None else (bias.shape, bias.dtype, bias.device),
    )
    result = input.new_empty(shape)
    if call:
        input, packed = aligned(input), aligned(packed)
        start = packed.data_ptr()
        addresses = [start + offset for offset in offsets]
        if bias is not None:
            bias = aligned(bias)
            addresses.append(bias.data_ptr())
        call(packed, input.data_ptr(), *addresses, result.data_ptr())
    return result


@functools.lru_cache(4096)
def _bound(
    text: str, stream: int, input: Any, packed: Any, bias: Any
) -> tuple[Call | None, tuple[int, ...], tuple[int, ...]]:
    layout, (shape, dtype, device) = parse(text), input
    check_packed(layout, *packed[:2])
    if shape[-1:] != (layout.columns,):
        raise InvalidArguments(f"input has shape {list(shape)}, but needs [..., {layout.columns}]")
    for name, tensor in (("weights are", packed), ("bias is", bias)):
        if tensor and tensor[2] != device:
            raise InvalidArguments(
                f"input is on {device}, but the layer's {name} on {tensor[2]}: move one with .to()"
            )
    rows, stored = math.prod(shape[:-1]), float_type("input's dtype", dtype)
    descs = {"src": MemoryDesc((rows, layout.columns), stored), **layout.descs}
    if bias:
        descs["bias"] = MemoryDesc(bias[0], float_type("bias's dtype", bias[1]))
    descs["dst"] = MemoryDesc((rows, layout.outputs), stored)
    place = place_of(device, stream)
    primitive = lazy_primitive(place, layout, stored, descs.get("bias"))
    call = place.bind(primitive, descs) if rows and layout.outputs else None
    return call, (*shape[:-1], layout.outputs), tuple(layout.offsets.values())


@functools.lru_cache(1024)
def lazy_primitive(
    place: Place, layout: Layout, dtype: DType, bias: MemoryDesc | None, glu: Glu | None = None
) -> Primitive:
    return layout.describe(place.engine, dtype, bias, glu=glu).create_lazily()


def _dequantize(packed: torch.Tensor, layout: str, dtype: torch.dtype, stream: int) -> torch.Tensor:
    check_packed(parse(layout), packed.shape, packed.dtype)
    float_type("dtype", dtype)
    return _packing.dequantize(place_of(packed.device, stream), packed, parse(layout), dtype)


def check_packed(layout: Layout, shape: torch.Size, dtype: torch.dtype) -> None:
    if (shape, dtype) != ((layout.nbytes,), torch.uint8):
        raise InvalidArguments(
            f"packed is {dtype} {list(shape)}, but its layout needs torch.uint8 [{layout.nbytes}]"
        )


def _fake_linear(input: Any, packed: Any, bias: Any, layout: str, stream: int) -> torch.Tensor:
    return input.new_empty((*input.shape[:-1], parse(layout).outputs))


def _fake_dequantize(packed: Any, layout: str, dtype: torch.dtype, stream: int) -> torch.Tensor:
    return packed.new_empty((parse(layout).outputs, parse(layout).columns), dtype=dtype)


def _keep_for_backward(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    _, packed, _, ctx.layout, ctx.stream = inputs
    ctx.packed = packed  # It is frozen, and may have been made in inference mode.


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    """Each layer's floats exist only while its own gradient is computed."""
    of_input = of_bias = None
    if ctx.needs_input_grad[0]:
        weight = torch.ops.dnnpy.dequantize(ctx.packed, ctx.layout, gradient.dtype, ctx.stream)
        of_input = gradient @ weight
    if ctx.needs_input_grad[2]:
        of_bias = gradient.sum_to_size(gradient.shape[-1:])
    return of_input, None, of_bias, None, None


def define(name: str, schema: str, kernel: Any, fake: Any, *derivative: Any) -> None:
    """A `derivative` is a backward function, and the one that sets up its context."""
    # `no_grad` has no derivative, whose wrapper would double the host time of a compiled call.
    for overload in (name, f"{name}.no_grad") if derivative else (name,):
        _library.define(overload + schema, tags=[torch.Tag.pt2_compliant_tag])
        _library.impl(overload, kernel, "CPU")
        _library.impl(overload, kernel, "CUDA")
        torch.library.register_fake(f"dnnpy::{overload}", fake, lib=_library)
    if derivative:
        backward, keep = derivative
        torch.library.register_autograd(
            f"dnnpy::{name}", backward, setup_context=keep, lib=_library
        )


define("linear", _LINEAR, linear, _fake_linear, _backward, _keep_for_backward)
define("dequantize", _DEQUANTIZE, _dequantize, _fake_dequantize)
