"""Puts a blocked concat's aligned inputs first, and permutes its consumers' weights to match."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np
from numpy.typing import NDArray

from ..._codegen.kernel import Refusal, require
from ..._core.errors import InvalidArguments, require_instance
from ..._core.extents import Dims
from ..._core.memory_desc import MemoryDesc, layout_of
from ..._core.tags import block_size
from ..._runtime.memory import Memory
from ...attrs.attr import Attr, parameters
from ...attrs.post_ops import Binary, Prelu, Select, Sum
from ...attrs.quant import group_sizes, parameter_desc
from ..base.descriptor import lowerings_of
from .consumers import (
    Consumer,
    Convolution,
    FeatureWise,
    Layer,
    Other,
    Output,
    as_consumers,
    input_axis,
)
from .descriptor import ConcatDesc

_FEATURES = 1
"""The axis of the features in activations."""

Indices = NDArray[np.intp]


class _Move(NamedTuple):
    """Place `i` along `axis` of an argument with these dims takes place `indices[i]`."""

    dims: Dims
    axis: int
    indices: Indices


class ConcatOrder:
    """The better order for the inputs of `concat`, given everything that reads its result.

    Where there is none, `reason` says why and every other member changes nothing.
    """

    def __init__(self, concat: ConcatDesc, consumers: Sequence[Consumer]) -> None:
        require_instance("concat", concat, ConcatDesc)
        readers = list(_walk(as_consumers(consumers)))
        layers = [consumer for _, consumer in readers if isinstance(consumer, Layer)]
        self._reason: str | None = None
        try:
            self._order = _aligned_first(concat)
            self._features = _feature_order(concat, self._order)
            for path, consumer in readers:
                _check_consumer(path, consumer, len(self._features))
            self._moves = {
                layer: _moves(path, layer, self._features)
                for path, layer in readers
                if isinstance(layer, Layer)
            }
            self._concat = _reordered(concat, self._order)
        except Refusal as refusal:
            self._reason, self._concat = str(refusal), concat
            self._order = tuple(range(len(concat.srcs)))
            self._features = _feature_order(concat, self._order)
            self._moves = {layer: {} for layer in layers}

    @property
    def order(self) -> Dims:
        """Source `i` of `concat` is the given concat's source `order[i]`."""
        return self._order

    @property
    def reason(self) -> str | None:
        """Why the order stays as it was; None if it changes."""
        return self._reason

    @property
    def concat(self) -> ConcatDesc:
        """The concat to run. Each scale has followed its source."""
        return self._concat

    @property
    def features(self) -> Indices:
        """The new result is `old[:, features]`, so weights on the host become `w[:, features]`."""
        return self._features.copy()

    def permute(self, consumer: Layer, /, **args: Any) -> dict[str, Any]:
        """`args`, with permuted copies of the weights and of the parameters that follow them.

        Call it once for each layer: it copies through the host. The memories given stay as they
        are, and other arguments pass through.
        """
        if not isinstance(consumer, Layer) or consumer not in self._moves:
            raise InvalidArguments(
                f"consumer={consumer!r} is not a FullyConnected or Convolution that this order "
                "was chosen for"
            )
        moves = self._moves[consumer]
        for name, move in moves.items():
            if name not in args:
                raise InvalidArguments(f"{name} is missing: {', '.join(moves)} must be permuted")
            require_instance(name, args[name], Memory)
            if args[name].desc.dims != move.dims:
                raise InvalidArguments(
                    f"{name} has dims {args[name].desc.dims}, but the consumer's are {move.dims}"
                )
        return args | {name: _permuted(args[name], move) for name, move in moves.items()}

    def __repr__(self) -> str:
        outcome = f"unchanged: {self._reason}" if self._reason else self._order
        return f"<ConcatOrder {outcome}>"


def _walk(consumers: Sequence[Consumer]) -> Iterator[tuple[str, Consumer]]:
    """Each consumer once, direct ones first, with its path."""
    queue = [(f"consumers[{index}]", consumer) for index, consumer in enumerate(consumers)]
    seen = set()
    for path, consumer in queue:
        if consumer not in seen:
            seen.add(consumer)
            yield path, consumer
            if isinstance(consumer, FeatureWise):
                queue += ((f"{path}.consumers[{i}]", c) for i, c in enumerate(consumer.consumers))


def _aligned_first(concat: ConcatDesc) -> Dims:
    dst = concat.args["dst"]
    require(concat.axis == _FEATURES, f"the concat is along axis {concat.axis}, not the features")
    block = block_size(layout_of(dst).axes[_FEATURES].blocks)
    require(block > 1, f"dst is {dst.tag}, which has no blocks of features")
    extents = [src.dims[_FEATURES] for src in concat.srcs]
    for index, src in enumerate(concat.srcs):
        require(
            0 in src.dims or _have_one_layout(src, dst),
            f"src_{index} is {src.tag} and dst {dst.tag}: all need one blocked layout",
        )
    require(not concat.in_place, f"in_place={concat.in_place} fixes where those sources lie")
    order = sorted(range(len(extents)), key=lambda index: extents[index] % block != 0)
    filled = [index for index in order if extents[index]]
    require(filled != sorted(filled), f"no input of whole blocks of {block} follows a partial one")
    return tuple(order)


def _have_one_layout(first: MemoryDesc, second: MemoryDesc) -> bool:
    pairs = list(zip(layout_of(first).axes, layout_of(second).axes, strict=True))
    # The stride of an axis that fits one block says nothing of the order.
    strides = [
        (one.stride, other.stride)
        for one, other in pairs
        if min(len(one.digits), len(other.digits)) > len(one.blocks)
    ]
    same_order = sorted(strides) == sorted(strides, key=lambda pair: pair[1])
    return same_order and all(one.blocks == other.blocks for one, other in pairs)


def _feature_order(concat: ConcatDesc, order: Dims) -> Indices:
    starts = np.cumsum([0, *(src.dims[concat.axis] for src in concat.srcs)])
    return np.concatenate([np.arange(starts[index], starts[index + 1]) for index in order])


def _reordered(concat: ConcatDesc, order: Dims) -> ConcatDesc:
    given = concat.attr.scales
    scales = {
        f"src_{i}": given[f"src_{old}"] for i, old in enumerate(order) if f"src_{old}" in given
    }
    srcs, attr = [concat.srcs[old] for old in order], attrs.evolve(concat.attr, scales=scales)
    impl = lowerings_of(concat)[0].policy.impl
    return ConcatDesc(concat.engine, srcs, _FEATURES, concat.args["dst"], attr, impl=impl)


def _check_consumer(path: str, consumer: Consumer, features: int) -> None:
    if isinstance(consumer, Output):
        raise Refusal(f"{path} is a network output, whose order the user sees")
    if isinstance(consumer, Other):
        raise Refusal(f"{path} is {consumer.name}, which may depend on the order")
    if isinstance(consumer, FeatureWise):
        for fused in _depending_on_order(consumer.attr):
            raise Refusal(f"{path} has {fused}, which depends on the order")
        return
    require(consumer.constant_weights, f"the weights of {path} are not constant")
    dims = consumer.weights.dims
    if isinstance(consumer, Convolution):
        require(consumer.groups == 1, f"{path} is a convolution in {consumer.groups} groups")
    else:
        src = consumer.desc.args["src"].dims
        require(len(src) == len(dims), f"{path} sums over the last axis of {src}, not the features")
    inputs = dims[input_axis(consumer)]
    if inputs != features and not (len(dims) == 2 and inputs > 0 and inputs % features == 0):
        raise InvalidArguments(
            f"{path} has weights of dims {dims}, which do not take the concat's {features} features"
        )


def _depending_on_order(attr: Attr) -> Iterator[str]:
    for name, _, _, quant in parameters(attr):
        if _varies_by_feature(quant.mask):
            yield f"per-channel {name}"
    for index, post_op in enumerate(attr.post_ops):
        operands = [post_op.desc] if isinstance(post_op, Binary | Select) else []
        operands += [post_op.cond] if isinstance(post_op, Select) else []
        if (
            isinstance(post_op, Sum)
            or (isinstance(post_op, Prelu) and _varies_by_feature(post_op.mask))
            or any(operand.dims[_FEATURES : _FEATURES + 1] != (1,) for operand in operands)
        ):
            yield f"post_ops[{index}]={post_op}"
    if attr.dropout or attr.rounding:
        yield "dropout" if attr.dropout else "stochastic rounding"


def _moves(path: str, layer: Layer, features: Indices) -> dict[str, _Move]:
    weights, axis = layer.weights.dims, input_axis(layer)
    span = weights[axis] // len(features)  # Above 1 for flattened spatial axes.
    inputs = (features[:, None] * span + np.arange(span)).ravel()
    moves = {"weights": _Move(weights, axis, inputs)}
    for name, _, _, quant in parameters(layer.attr):
        own_axis = axis if name.startswith("weights") else _FEATURES
        if name.startswith("dst") or not quant.mask >> own_axis & 1:
            continue
        group = group_sizes(quant, len(weights))[own_axis]
        if group >= len(inputs):
            continue
        require(name != "src_zero_points", f"{path} has per-channel src zero points")
        require(
            name.startswith("weights") or quant.mask == 1 << _FEATURES,
            f"{name} of {path} vary by feature and by position, so they are not constant",
        )
        old_groups = inputs // group
        moved = old_groups[::group]
        require(
            np.array_equal(moved.repeat(group)[: len(inputs)], old_groups),
            f"the order would split the groups of {group} features in {name} of {path}",
        )
        moves[name] = _Move(parameter_desc(quant, name, weights).dims, own_axis, moved)
    return moves


def _varies_by_feature(mask: int) -> bool:
    return bool(mask >> _FEATURES & 1)


def _permuted(memory: Memory, move: _Move) -> Memory:
    values = memory.numpy().take(move.indices, move.axis)
    return Memory.from_numpy(memory.engine, values, memory.desc)
