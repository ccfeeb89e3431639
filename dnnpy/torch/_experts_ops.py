"""The operator `torch.ops.dnnpy.experts`, and its derivative."""

import functools
import json
from typing import Any

import torch

from .. import (
    RUNTIME,
    CombineExpertsDesc,
    DType,
    InvalidArguments,
    MemoryDesc,
    Primitive,
    SortByExpertDesc,
    Unimplemented,
)
from ..post_ops import Glu
from ._layout import parse
from ._ops import check_packed, define, lazy_primitive
from ._packing import aligned, dequantize
from ._places import Call, Place, place_of
from ._weights import float_type

_VERSION = 1
_TENSORS = "hidden_states top_k_index top_k_weights gate_up gate_up_bias down down_bias".split()
_ARGUMENTS = ", ".join(f"Tensor{'?' * name.endswith('bias')} {name}" for name in _TENSORS)
_ARGUMENTS += ", str gate_up_layout, str down_layout, str settings"


def settings_text(glu: Glu) -> str:
    """It goes into exported programs and pickles."""
    fields = {name: getattr(glu, name) for name in ("alg", "alpha", "beta", "limit", "shift")}
    return json.dumps({"version": _VERSION, "glu": fields})


def glu_in(settings: str) -> Glu:
    fields = json.loads(settings)
    if fields["version"] != _VERSION:
        raise Unimplemented(
            f"these experts are stored in version {fields['version']}, but this release reads "
            f"version {_VERSION}: upgrade dnnpy"
        )
    return Glu(**fields["glu"])


def experts(*arguments: Any) -> torch.Tensor:
    """All that can be checked by shape, type and device is checked once, in `_bound`."""
    tensors, texts = arguments[: len(_TENSORS)], arguments[len(_TENSORS) :]
    calls = _bound(*texts, *(None if t is None else (t.shape, t.dtype, t.device) for t in tensors))
    if not calls:
        return tensors[0].new_zeros(tensors[0].shape)
    index = tensors[1].to(torch.int32, memory_format=torch.contiguous_format)
    held: list[Any] = [t if t is None else aligned(t) for t in (tensors[0], index, *tensors[2:])]
    x, layouts = held[0], [parse(text) for text in texts[:2]]
    offsets, positions = index.new_empty(layouts[0].experts), index.new_empty(index.shape)
    rows, gated = (x.new_empty((index.numel(), layout.columns)) for layout in layouts)
    result = x.new_empty(x.shape)

    def run(call: Call, holder: torch.Tensor, *others: Any, start: tuple[int, ...] = ()) -> None:
        call(holder, *start, *(t.data_ptr() for t in others if t is not None))

    run(calls[0], result, x, held[1], rows, offsets, positions)
    # Once gate and up have read the sorted rows, down's results take their place.
    steps = (held[3:5], rows, gated), (held[5:], gated, rows)
    for call, layout, ((packed, bias), src, dst) in zip(calls[1:3], layouts, steps, strict=True):
        parts = tuple(packed.data_ptr() + offset for offset in layout.offsets.values())
        run(call, packed, bias, src, offsets, dst, start=parts)
    run(calls[3], result, rows, positions, held[2], result)
    return result


@functools.lru_cache(4096)
def _bound(gate_up_text: str, down_text: str, settings: str, *tensors: Any) -> list[Call]:
    """Each of `tensors` is a shape, a type and a device."""
    (shape, dtype, device), index, weights = tensors[:3]
    for name, tensor in zip(_TENSORS, tensors, strict=True):
        if tensor and tensor[2] != device:
            raise InvalidArguments(
                f"hidden_states is on {device}, but {name} on {tensor[2]}: move one with .to()"
            )
    first, second = parse(gate_up_text), parse(down_text)
    if len(shape) != 2 or index[0][:-1] != shape[:1] or weights[0] != index[0]:
        raise InvalidArguments(
            f"hidden_states, top_k_index and top_k_weights have shapes {list(shape)}, "
            f"{list(index[0])} and {list(weights[0])}, but need [T, {first.columns}], "
            "[T, k] and [T, k]"
        )
    if index[1] not in (torch.int32, torch.int64):
        raise InvalidArguments(f"top_k_index is {index[1]}, but must be int32 or int64")
    stored = float_type("hidden_states's dtype", dtype)
    x, choices = MemoryDesc(shape, stored), MemoryDesc(index[0], DType.s32)
    shares = MemoryDesc(index[0], float_type("top_k_weights's dtype", weights[1]))
    if not index[0].numel():
        return []
    rows, gated = (
        MemoryDesc((index[0].numel(), n), stored) for n in (first.columns, second.columns)
    )
    place, offsets = place_of(device), MemoryDesc((first.experts,), DType.s32)
    sort, combine = routing(place, first.experts, first.columns, stored, shares.dtype)
    descs = {"src": x, "indices": choices, "dst": rows, "offsets": offsets, "positions": choices}
    calls = [place.bind(sort, descs)]
    for layout, (packed, bias), src, dst, glu in (
        (first, tensors[3:5], rows, gated, glu_in(settings)),
        (second, tensors[5:], gated, rows, None),
    ):
        check_packed(layout, *packed[:2])
        descs = dict(layout.descs)
        if bias:
            descs["bias"] = MemoryDesc(bias[0], float_type("a bias's dtype", bias[1]))
            descs["bias"] = descs["bias"].reshape(
                (layout.experts, bias[0].numel() // layout.experts)
            )
        primitive = lazy_primitive(place, layout, stored, descs.get("bias"), glu)
        calls.append(place.bind(primitive, descs | {"src": src, "offsets": offsets, "dst": dst}))
    descs = {"src": rows, "positions": choices, "weights": shares, "dst": x}
    return [*calls, place.bind(combine, descs)]


@functools.lru_cache(256)
def routing(
    place: Place, count: int, features: int, dtype: DType, weights_type: DType
) -> tuple[Primitive, Primitive]:
    """The sort and the weighted sum, for any number of tokens and of choices."""
    rows, offsets = MemoryDesc((RUNTIME, features), dtype), MemoryDesc((count,), DType.s32)
    index, weights = (MemoryDesc((RUNTIME, RUNTIME), t) for t in (DType.s32, weights_type))
    return (
        SortByExpertDesc(place.engine, rows, index, rows, offsets).create_lazily(),
        CombineExpertsDesc(place.engine, rows, index, weights, rows).create_lazily(),
    )


def _gradients(gradient: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    """Of the hidden states, the routing weights and the biases. It waits for the indices."""
    x, index, shares, gate_up, gate_up_bias, down, down_bias, *texts, settings = arguments
    if (glu := glu_in(settings)).alg != "swish":
        raise Unimplemented(f"experts have gradients only with swish, not with {glu.alg}")
    count = parse(texts[0]).experts
    first, second = (
        dequantize(place_of(x.device), packed, parse(text), x.dtype).unflatten(0, (count, -1))
        for packed, text in zip((gate_up, down), texts, strict=True)
    )
    results = [tensor.zero_() for tensor in _fake_gradients(gradient, *arguments)]
    of_x, of_shares, of_first_bias, of_second_bias = results

    def layer(rows: Any, weights: Any, bias: Any, expert: int) -> Any:
        own = 0 if bias is None else bias.reshape(count, -1)[expert]
        return (rows @ weights[expert].T).float() + own

    for expert in range(count):
        tokens, choices = torch.where(index == expert)
        gate, up = layer(x[tokens], first, gate_up_bias, expert).unflatten(1, (-1, 2)).unbind(2)
        capped, factor = gate.clamp(max=glu.limit), up.clamp(-glu.limit, glu.limit) + glu.shift
        sigmoid = torch.sigmoid(glu.alpha * capped)
        y = layer((capped * sigmoid * factor).to(x.dtype), second, down_bias, expert)
        of_shares[tokens, choices] = (y * gradient[tokens]).sum(1)
        of_y = gradient[tokens] * shares[tokens, choices, None].float()
        common = (of_y.to(x.dtype) @ second[expert]) * sigmoid
        of_gate = common * factor * (1 + glu.alpha * capped * (1 - sigmoid)) * (gate <= glu.limit)
        of_both = torch.stack([of_gate, common * capped * (up.abs() <= glu.limit)], 2).flatten(1)
        of_x.index_add_(0, tokens, (of_both.to(x.dtype) @ first[expert]).float())
        of_first_bias.view(count, -1)[expert] = of_both.sum(0)
        of_second_bias.view(count, -1)[expert] = of_y.sum(0)
    return results


def _fake_gradients(gradient: Any, x: Any, index: Any, *others: Any) -> list[torch.Tensor]:
    shapes = x.shape, index.shape, *(parse(text).outputs for text in others[-3:-1])
    return [x.new_empty(shape, dtype=torch.float32) for shape in shapes]


def _keep_for_backward(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.frozen = inputs[3:]  # They may have been made in inference mode.


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    inputs = (*ctx.saved_tensors, *ctx.frozen)
    found = dict(
        zip((0, 2, 4, 6), torch.ops.dnnpy.experts_backward(gradient, *inputs), strict=True)
    )
    needs = enumerate(ctx.needs_input_grad)
    return tuple(found[i].to(inputs[i].dtype) if is_needed else None for i, is_needed in needs)


def _fake(x: Any, *others: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


define("experts", f"({_ARGUMENTS}) -> Tensor", experts, _fake, _backward, _keep_for_backward)
define(
    "experts_backward", f"(Tensor gradient, {_ARGUMENTS}) -> Tensor[]", _gradients, _fake_gradients
)
