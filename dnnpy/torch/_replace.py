"""The swap of a model's layers for dnnpy's."""

import contextlib
import fnmatch
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import DType, Error, InvalidArguments, Stream, Unimplemented
from ..checkpoints import Checkpoint
from ._linear import Linear
from ._packed_layer import mark_transposed
from ._quantize import quantize
from ._weights import Weights, from_numpy


def replace_linears(
    model: torch.nn.Module,
    weights: str | Checkpoint | None = None,
    group_size: int | None = 128,
    *,
    skip: Sequence[str] = (),
    stream: Stream | None = None,
    fpmath: str | None = None,
) -> list[str]:
    """Swaps the nn.Linear layers inside `model` for Linear, all or none, and returns their names.

    `weights` is None to keep their floats, a type to quantize them to, or a Checkpoint whose
    quantized layers take their places. `skip` holds shell patterns of names to leave alone.
    `stream` and `fpmath` are Linear's.
    """
    if not isinstance(model, torch.nn.Module) or isinstance(model, torch.nn.Linear):
        raise InvalidArguments(
            f"model must be a torch.nn.Module that contains layers, not {type(model).__name__}"
        )
    found = find_layers(model)
    if isinstance(weights, Checkpoint):
        refuse_experts(weights)
        if not weights.layers:
            raise InvalidArguments(f"{weights} has no quantized layers")
        tables = {n for n, m in model.named_modules() if isinstance(m, torch.nn.Embedding)}
        if strangers := [n for n in weights.layers if n not in found and n not in tables]:
            is_gguf = "GGUF.version" in weights.config
            raise InvalidArguments(
                f"{weights} has layer {strangers[0]!r}, but the model does not"
                + '. Open it as Checkpoint(path, {"transformers_names": True})' * is_gguf
            )
    chosen, replacements = without(found, skip), {}
    for name, module in chosen.items():
        with naming(name):
            if module not in replacements:
                replacements[module] = _replacement(
                    name, module, weights, group_size, stream=stream, fpmath=fpmath
                )
    for name, module in chosen.items():
        model.set_submodule(name, replacements[module])
    return list(chosen)


def refuse_experts(checkpoint: Checkpoint) -> None:
    for name in checkpoint.expert_layers:
        raise Unimplemented(
            f"{name}: it holds all experts in one tensor, which no nn.Linear stands for. Load it "
            "with DnnpyConfig, or give Checkpoint.experts(name) to Experts"
        )


def find_layers(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Not subclasses, which may compute something else."""
    modules = model.named_modules(remove_duplicate=False)
    return {name: m for name, m in modules if type(m) is torch.nn.Linear or _is_conv1d(m)}


def without(layers: Mapping[str, Any], skip: Sequence[str]) -> dict[str, Any]:
    skipped = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not (matches := fnmatch.filter(layers, pattern)):
            raise InvalidArguments(f"skip={pattern!r} matches the name of no layer to swap")
        skipped.update(matches)
    return {name: module for name, module in layers.items() if name not in skipped}


@contextlib.contextmanager
def naming(layer: str, way_out: str = "") -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"{layer}: {error}{way_out}") from error.__cause__


def by_outputs(module: torch.nn.Module, weight: torch.Tensor) -> torch.Tensor:
    """The module's `weight` as [OC, IC]."""
    return weight.T if _is_conv1d(module) else weight


def read_layer(
    module: torch.nn.Module, checkpoint: Checkpoint, name: str, device: torch.device
) -> tuple[Weights, torch.Tensor | None]:
    """The weights and bias that the checkpoint has for `module`."""
    host, shape = checkpoint.layer(name), by_outputs(module, module.weight).shape
    if host.shape != shape:
        raise InvalidArguments(f"its weight is {list(shape)}, but {checkpoint} has {host}")
    bias = None if host.bias is None else from_numpy(host.bias, DType.f32)
    return Weights.from_host(host, device), bias


def stand_in(module: torch.nn.Module, *arguments: Any, **options: Any) -> Linear:
    """`Linear(...)`, to take the place of `module`."""
    layer = Linear(*arguments, **options)
    layer.train(module.training)
    if _is_conv1d(module):
        mark_transposed(layer)
    return layer


def _replacement(
    name: str, module: Any, weights: Any, group_size: int | None, **options: Any
) -> Linear:
    if module._forward_hooks or module._forward_pre_hooks:
        raise InvalidArguments("it has forward hooks, which would be lost: remove them, or skip it")
    weight, bias = by_outputs(module, module.weight), module.bias
    if isinstance(weights, Checkpoint):
        if name in weights.layers:
            device = torch.device("cpu") if weight.is_meta else weight.device
            weight, bias = read_layer(module, weights, name, device)
    elif weights is not None:
        weight = quantize(weight, weights, group_size)
    return stand_in(module, weight, bias, dtype=module.weight.dtype, **options)


def _is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's layer, whose weight is [IC, OC]. No model has one before transformers is imported."""
    return type(module) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)
