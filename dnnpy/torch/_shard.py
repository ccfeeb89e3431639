"""A range of a layer's outputs or inputs."""

import math

import torch

from .. import Unimplemented
from ..checkpoints import from_gptq
from ._formats import gptq_tensors
from ._weights import FAST_GROUP, SCALES, SUPER_MINS, SUPER_SCALES, VALUES, Weights


def take_outputs(weights: Weights, start: int, stop: int) -> Weights:
    return weights.changed(lambda tensor: tensor[start:stop])


def take_inputs(weights: Weights, start: int, stop: int) -> Weights:
    values, order = weights.tensors[VALUES], weights.input_order
    if SCALES not in weights.tensors:
        return weights._replace(tensors={VALUES: values[:, start:stop]})
    if order is not None:
        return _take_scattered_inputs(weights, order, start, stop)

    def new_size(old: int) -> int:
        return stop - start if start // old == (stop - 1) // old else math.gcd(old, start)

    size = new_size(weights.group_size)
    super_size = weights.super_group_size and new_size(weights.super_group_size)
    tensors = {VALUES: values[:, start:stop]}
    for name in list(weights.tensors)[1:]:
        step = super_size if name in (SUPER_SCALES, SUPER_MINS) else size
        tensors[name] = weights.parameter(name, torch.arange(start, stop, step).to(values.device))
    return weights._replace(tensors=tensors, group_size=size, super_group_size=super_size)


def _take_scattered_inputs(weights: Weights, order: torch.Tensor, start: int, stop: int) -> Weights:
    """The shard has an uneven part of every group, which GPTQ's importer evens out."""
    columns = ((order >= start) & (order < stop)).nonzero()[:, 0]
    part = {**weights.tensors, VALUES: weights.tensors[VALUES][:, columns]}
    try:
        tensors = gptq_tensors(weights._replace(tensors=part, input_order=None))
    except Unimplemented as error:
        raise Unimplemented(f"these act-order weights split only by outputs: {error}") from None
    tensors["g_idx"] = columns // weights.group_size
    scales = tensors["scales"]
    arrays = {name: tensor.cpu().numpy() for name, tensor in tensors.items() if name != "scales"}
    arrays["scales"] = scales.cpu().double().numpy().astype(weights.types[SCALES].numpy)
    bits = weights.types[VALUES].bits
    host = from_gptq(**arrays, checkpoint_format="gptq_v2", group_size=FAST_GROUP, bits=bits)
    shard = Weights.from_host(host, order.device)
    inputs = order[columns] - start
    return shard._replace(
        input_order=inputs if shard.input_order is None else inputs[shard.input_order]
    )
