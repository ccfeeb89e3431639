"""`scaled_dot_product_attention`, and the operator `torch.ops.dnnpy.attention` behind it."""

import functools
import math
from typing import Any

import torch

from .. import RUNTIME, AttentionDesc, InvalidArguments, MemoryDesc, Primitive, Unimplemented
from ._packing import ALIGNMENT
from ._places import Call, Place, place_of
from ._weights import float_type, require_tensor

_library = torch.library.Library("dnnpy", "FRAGMENT")
_NAMES = ("query", "key", "value", "mask", "sinks", "dst")
_Settings = tuple[bool, float | None, float | None]


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """As torch's, without dropout. `softcap` and `sinks` are as in `AttentionDesc`."""
    tensors = {"query": query, "key": key, "value": value}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor) or tensor.is_nested:
            require_tensor(name, tensor)
        if tensor.ndim < 2:
            raise InvalidArguments(f"{name} has shape {list(tensor.shape)}, but needs [..., S, D]")
    if dropout_p:
        raise Unimplemented(f"dropout_p={dropout_p}: there is no dropout. Is the model in eval()?")
    if torch.is_autocast_enabled(query.device.type):
        dtype = torch.get_autocast_dtype(query.device.type)
        query, key, value = query.to(dtype), key.to(dtype), value.to(dtype)
    rank = max(tensor.ndim for tensor in tensors.values())
    query, key, value = (t[(None,) * (max(rank, 4) - t.ndim)] for t in (query, key, value))
    heads, kv_heads = query.size(-3), max(key.size(-3), value.size(-3))
    if not enable_gqa and kv_heads not in (1, heads) and heads != 1:
        raise InvalidArguments(f"query has {heads} heads and key {kv_heads}: pass enable_gqa=True")
    heads = kv_heads if heads == 1 else heads
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        query = _as_four_axes(query, batch, heads, *query.shape[-2:])
        key, value = (_as_four_axes(t, batch, kv_heads, *t.shape[-2:]) for t in (key, value))
        if attn_mask is not None:
            attn_mask = _as_four_axes(attn_mask, batch, heads, query.size(2), key.size(2))
    except RuntimeError as error:
        raise InvalidArguments(
            f"query, key, value and attn_mask do not broadcast: {error}"
        ) from None
    result = torch.ops.dnnpy.attention(
        query, key, value, attn_mask, sinks, is_causal, scale, softcap
    )
    return result if rank == 4 else result.reshape((*batch, *result.shape[1:])[-rank:])


def _as_four_axes(tensor: torch.Tensor, batch: torch.Size, *rest: int) -> torch.Tensor:
    return tensor.expand(*batch, *rest).flatten(0, -4)


def _attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, sinks: Any, *rest: Any
) -> torch.Tensor:
    result, place = _new_result(query, key, value), place_of(query.device)
    given = zip(_NAMES, (query, key, value, mask, sinks, result), strict=True)
    tensors = {name: _readable(place, tensor) for name, tensor in given if tensor is not None}
    layouts = tuple((name, t.shape, t.stride(), t.dtype, t.device) for name, t in tensors.items())
    _bound(place, layouts, rest)(query, *(tensor.data_ptr() for tensor in tensors.values()))
    return result if tensors["dst"] is result else result.copy_(tensors["dst"])


def _new_result(query: torch.Tensor, key: Any, value: torch.Tensor, *rest: Any) -> torch.Tensor:
    """Its heads lie as query's do, so that a model's next transpose copies nothing."""
    batch, heads, tokens, _ = query.shape
    if query.stride(1) < query.stride(2):
        return query.new_empty((batch, tokens, heads, value.size(3))).transpose(1, 2)
    return query.new_empty((batch, heads, tokens, value.size(3)))


def _readable(place: Place, tensor: torch.Tensor) -> torch.Tensor:
    """A device that copies host tensors takes only whole ones."""
    is_shared = tensor.is_cuda or place.engine.kind == "cpu"
    has_rows = tensor.is_contiguous() or (is_shared and tensor.stride(-1) == 1)
    if has_rows and not (tensor.data_ptr() % ALIGNMENT or tensor.is_neg()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@functools.lru_cache(1024)
def _bound(place: Place, layouts: tuple[Any, ...], settings: _Settings) -> Call:
    descs, device = {}, layouts[0][4]
    for name, shape, strides, dtype, own_device in layouts:
        if own_device != device:
            raise InvalidArguments(f"query is on {device}, but {name} on {own_device}")
        stored = "u8" if (name, dtype) == ("mask", torch.bool) else float_type(name, dtype)
        descs[name] = MemoryDesc(shape, stored, strides=(*strides[:-1], 1))
    general = tuple((name, _for_any_length(name, desc)) for name, desc in descs.items())
    return place.bind(_primitive(place, general, settings), descs)


def _for_any_length(name: str, desc: MemoryDesc) -> MemoryDesc:
    """A cache grows with every token, and must compile nothing when it does."""
    if name == "sinks":
        return desc
    dims = (RUNTIME, desc.dims[1], RUNTIME, RUNTIME if name == "mask" else desc.dims[3])
    return MemoryDesc(dims, desc.dtype, strides=(RUNTIME, RUNTIME, RUNTIME, 1))


@functools.lru_cache(256)
def _primitive(place: Place, descs: tuple[Any, ...], settings: _Settings) -> Primitive:
    is_causal, scale, softcap = settings
    causal = "top_left" if is_causal else False
    pd = AttentionDesc(place.engine, **dict(descs), causal=causal, scale=scale, softcap=softcap)
    return pd.create_lazily()


def _in_torch(settings: _Settings, query: Any, key: Any, value: Any, mask: Any, sinks: Any) -> Any:
    """The same function, for its derivative."""
    is_causal, scale, softcap = settings
    key, value = (t.float().repeat_interleave(query.size(1) // t.size(1), 1) for t in (key, value))
    scores = query.float() @ key.mT * (query.size(3) ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    # A last column that has no value: the sinks, or else one that only an empty row attends to.
    last = scores.new_full((1,), torch.finfo(scores.dtype).min) if sinks is None else sinks.float()
    scores = torch.cat((scores, last[:, None, None].expand(*scores.shape[:3], 1)), -1)
    return (scores.softmax(-1)[..., :-1] @ value).to(query.dtype)


def _keep_for_backward(ctx: Any, inputs: Any, output: torch.Tensor) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.settings = inputs[5:]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    """It stores all the scores of one call, as torch's plain attention does."""
    needs = ctx.needs_input_grad
    with torch.enable_grad():
        pairs = zip(ctx.saved_tensors, needs, strict=False)
        inputs = [t.detach().requires_grad_() if is_needed else t for t, is_needed in pairs]
        wanted = [t for t, is_needed in zip(inputs, needs, strict=False) if is_needed]
        found = iter(torch.autograd.grad(_in_torch(ctx.settings, *inputs), wanted, gradient))
    return tuple(next(found) if is_needed else None for is_needed in needs)


_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? sinks, bool is_causal,"
    " float? scale, float? softcap) -> Tensor",
    tags=[torch.Tag.pt2_compliant_tag],
)
for _device in ("CPU", "CUDA"):
    _library.impl("attention", _attention, _device)
torch.library.register_fake("dnnpy::attention", _new_result, lib=_library)
torch.library.register_autograd(
    "dnnpy::attention", _backward, setup_context=_keep_for_backward, lib=_library
)
