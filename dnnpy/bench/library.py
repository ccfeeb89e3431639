"""Puts a problem to dnnpy, through the public API alone."""

from collections.abc import Callable
from typing import Any

import attrs
import numpy as np

import dnnpy as dnn

from . import layouts
from .formats import FORMATS, Array
from .problem import PostOp, Problem, Quant, Tensor

_GUARD_BYTES = 256
_Makers = dict[str, Callable[..., dnn.Descriptor]]
_PRODUCTS: _Makers = {
    "matmul": dnn.MatmulDesc,
    "fc": dnn.FullyConnectedDesc,
    "conv": dnn.ConvolutionDesc,
    "deconv": dnn.DeconvolutionDesc,
}
_BY_ALGORITHM: _Makers = {
    "pool": dnn.PoolingDesc,
    "resampling": dnn.ResamplingDesc,
    "reduction": dnn.ReductionDesc,
}
_NORMS: _Makers = {"lnorm": dnn.LayerNormDesc, "gnorm": dnn.GroupNormDesc}


class Wrong(Exception):
    """The library's answer is not the one expected."""


def _desc(tensor: Tensor, real: bool = False) -> dnn.MemoryDesc:
    hidden = 0 if real else tensor.runtime_mask
    dims = [dnn.RUNTIME if hidden >> axis & 1 else dim for axis, dim in enumerate(tensor.dims)]
    return dnn.MemoryDesc(dims, tensor.dtype, tensor.tag, strides=tensor.strides)


def _attr(problem: Problem, descs: dict[str, dnn.MemoryDesc]) -> dnn.Attr:
    def quants(given: dict[str, Quant]) -> dict[str, dnn.Quant]:
        return {
            arg: dnn.Quant(int(quant.mask), quant.groups or None, quant.dtype, mode=quant.mode)
            for arg, quant in given.items()
        }

    def post_op(index: int, op: PostOp) -> Any:
        name = f"post_op_{index}"
        if op.kind == "sum":
            return dnn.post_ops.Sum(op.alpha, op.beta, op.dtype)
        if op.operand is None:
            return dnn.post_ops.Eltwise(op.alg, op.alpha, op.beta)
        if op.kind == "prelu":
            return dnn.post_ops.Prelu(int(op.operand.mask))
        if op.kind == "select":
            return dnn.post_ops.Select(descs[name], descs[f"{name}_cond"])
        return dnn.post_ops.Binary(op.alg, descs[name])

    dropout = problem.dropout
    return dnn.Attr(
        scales=quants(problem.scales),
        zero_points=quants(problem.zero_points),
        precomputed_reductions=quants(problem.reductions),
        post_ops=[post_op(*entry) for entry in enumerate(problem.post_ops)],
        fpmath=problem.fpmath,
        accumulation=problem.accumulation,
        rounding=dict.fromkeys(problem.stochastic, "stochastic"),
        deterministic=problem.deterministic,
        dropout=dnn.Dropout(descs.get("dropout_mask"), bool(dropout.offset)) if dropout else None,
        scratchpad=problem.scratchpad,
    )


def describe(engine: dnn.Engine, problem: Problem, impl: str | None = None) -> Any:
    """The primitive descriptor."""
    descs = {name: _desc(tensor) for name, tensor in problem.tensors.items()}
    common: dict[str, Any] = {"attr": _attr(problem, descs), "impl": impl}

    def given(*names: str) -> list[Any]:
        return [descs.get(name) for name in names]

    common.update(problem.settings)
    if problem.kind in _BY_ALGORITHM:
        return _BY_ALGORITHM[problem.kind](engine, problem.alg, *given("src", "dst"), **common)
    if problem.kind == "softmax":
        return dnn.SoftmaxDesc(engine, *given("src", "dst"), **common)
    if problem.alg == "rms" and "mean" not in descs:
        return dnn.RmsNormDesc(engine, *given("src", "weights", "dst"), **common)
    if problem.kind in _NORMS:
        common.update(mean=descs.get("mean"), variance=descs.get("variance"))
        return _NORMS[problem.kind](engine, *given("src", "weights", "bias", "dst"), **common)
    if problem.groups:
        return dnn.GroupedMatmulDesc(engine, *given("src", "weights", "dst", "bias"), **common)
    if problem.kind in _PRODUCTS:
        return _PRODUCTS[problem.kind](engine, *given("src", "weights", "dst", "bias"), **common)
    if problem.kind == "fc_backward_data":
        tensors = given("diff_src", "weights", "diff_dst")
        return dnn.FullyConnectedBackwardDataDesc(engine, *tensors, **common)
    if problem.kind == "fc_backward_weights":
        tensors = given("src", "diff_weights", "diff_dst", "diff_bias")
        return dnn.FullyConnectedBackwardWeightsDesc(engine, *tensors, **common)
    if problem.kind == "reorder":
        return dnn.ReorderDesc(engine, *given("src", "dst"), **common)
    if problem.kind == "concat":
        dst = None if problem.implicit_dst else descs["dst"]
        return dnn.ConcatDesc(engine, given(*problem.sources), problem.axis, dst, **common)
    if problem.kind == "sdpa":
        tensors = given("query", "key", "value", "dst")
        common.update(mask=descs.get("mask"), causal=problem.alg or False)
        return dnn.AttentionDesc(engine, *tensors, **common)
    if problem.kind == "binary":
        tensors = given("src_0", "src_1", "dst")
        return dnn.BinaryDesc(engine, problem.alg, *tensors, cond=descs.get("cond"), **common)
    common.update(alpha=problem.alpha, beta=problem.beta)
    if problem.kind == "eltwise":
        return dnn.EltwiseDesc(engine, problem.alg, *given("src", "dst"), **common)
    tensors = given("src" if "src" in descs else "dst", "diff_dst", "diff_src")
    return dnn.EltwiseBackwardDesc(engine, problem.alg, *tensors, **common)


class Arguments:
    """The memories of one execution. Bytes are placed, and read back, by `layouts`."""

    def __init__(self, stream: dnn.Stream, problem: Problem, descriptor: Any) -> None:
        self._stream, self._problem = stream, problem
        self._descs: dict[str, dnn.MemoryDesc] = {}
        self._tensors: dict[str, Tensor] = {}
        for name, tensor in problem.tensors.items():
            desc = descriptor.args[name] if tensor.tag == "any" else _desc(tensor, real=True)
            if (desc.dims, desc.dtype) != (tensor.dims, tensor.dtype):
                raise Wrong(f"args[{name!r}] is {desc}, not {tensor.dtype} with dims {tensor.dims}")
            if tensor.tag == "any" and desc.tag.islower():
                tensor = attrs.evolve(tensor, tag=None, strides=desc.strides)
            self._descs[name], self._tensors[name] = desc, tensor
        self.values: dict[str, Any] = {}
        self._bytes: dict[str, dnn.Memory] = {}  # all that lies under each memory
        if problem.stochastic:
            self.values["rounding_seed"] = problem.stochastic[problem.result]
        if dropout := problem.dropout:
            self.values.update(dropout_probability=dropout.probability, dropout_seed=dropout.seed)
            if dropout.offset:
                self.values["dropout_offset"] = dropout.offset
        if "scratchpad" in descriptor.args:
            desc = descriptor.args["scratchpad"]
            poison = np.full(desc.nbytes + 1, 0xFF, np.uint8)
            self.values["scratchpad"] = self._upload("scratchpad", desc, poison)

    @property
    def nbytes(self) -> int:
        return sum(desc.nbytes for desc in self._descs.values())

    def outputs_for(self, primitive: Any, data: dict[str, Array]) -> dict[str, Array]:
        self._store(data)
        primitive.execute(self._stream, **self.values)
        self._stream.wait()
        return self._load()

    def _store(self, data: dict[str, Array]) -> None:
        """Tensors that are not in `data` are filled with poison."""

        def memory(name: str) -> dnn.Memory:
            tensor, desc = self._tensors[name], self._descs[name]
            if layouts.is_known(tensor):
                raw = layouts.pack(tensor, data.get(name), desc.nbytes + _GUARD_BYTES)
                return self._upload(name, desc, raw)
            if name in data:
                return dnn.Memory.from_numpy(self._stream.engine, data[name], desc)
            return self._upload(name, desc, layouts.pack(tensor, None, desc.nbytes + _GUARD_BYTES))

        self._place(memory)
        for kind in ("scales", "zero_points"):
            for arg, quant in getattr(self._problem, kind).items():
                if quant.on_host:
                    self.values[f"{arg}_{kind}"] = data[f"{arg}_{kind}"].item()

    def store_repeating(self, pools: dict[str, Array], rng: np.random.Generator) -> None:
        """Plausible values in any order, which is all that a timing needs."""

        def memory(name: str) -> dnn.Memory:
            dtype, desc = self._tensors[name].dtype, self._descs[name]
            if name == "offsets" and (groups := self._problem.groups):
                return self._upload(name, desc, np.array(groups.ends, np.int32).view(np.uint8))
            values = rng.choice(pools.get(name, np.ones(1, FORMATS[dtype].storage)), 8186)
            raw = layouts.pack(
                Tensor(values.shape, dtype, "a"), values, 8186 * FORMATS[dtype].bits // 8
            )
            return self._upload(name, desc, np.resize(raw, desc.nbytes + _GUARD_BYTES))

        self._place(memory)

    def _load(self) -> dict[str, Array]:
        """The outputs, once their gaps, padding and surroundings are seen to be in order."""
        got = {}
        for name in self._problem.outputs:
            tensor, memory = self._tensors[name], self.values[name]
            if not layouts.is_known(tensor):
                got[name] = memory.numpy()
                continue
            got[name], fault = layouts.unpack(tensor, self._bytes[name].numpy())
            if fault:
                raise Wrong(f"{name}: {fault}")
        return got

    def _place(self, memory: Callable[[str], dnn.Memory]) -> None:
        self.values.update({name: memory(name) for name in self._tensors})
        if source := self._problem.in_place:
            self.values[self._problem.result] = self.values[source]
            if source in self._bytes:
                self._bytes[self._problem.result] = self._bytes[source]

    def _upload(self, name: str, desc: dnn.MemoryDesc, raw: Array) -> dnn.Memory:
        self._bytes[name] = dnn.Memory.from_numpy(self._stream.engine, raw)
        return self._bytes[name].view(desc)
