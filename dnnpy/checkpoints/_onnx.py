"""ONNX files, and ONNX Runtime's MatMulNBits operator."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import InvalidArguments, Unimplemented
from ._checks import FLOATS, Array, ceil_div, count, reading, tensor
from ._codes import field_width, from_codes, unpack
from ._tensor_file import TensorFile, require_name
from ._weights import QuantizedWeights


def from_matmul_nbits(
    B: Array,
    scales: Array,
    zero_points: Array | None = None,
    g_idx: Array | None = None,
    bias: Array | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
) -> QuantizedWeights:
    """The constant inputs and the attributes of a `com.microsoft::MatMulNBits` node."""
    bits, features, outputs = field_width(bits), count("K", K), count("N", N)
    length = count("block_size", block_size)
    if length < 16 or length & length - 1:
        raise InvalidArguments(f"block_size={length} must be a power of two, at least 16")
    blocks = ceil_div(features, length)
    packed = _shaped("B", B, (np.uint8,), (outputs, blocks, length * bits // 8))
    scales = _shaped("scales", scales, FLOATS, (outputs, blocks))
    zeros = zero_points
    if isinstance(zeros, np.ndarray) and zeros.dtype == np.uint8:
        shape = (outputs, ceil_div(blocks * bits, 8))
        zeros = unpack(_shaped("zero_points", zeros, (np.uint8,), shape), bits)[:, :blocks]
    elif zeros is not None:
        zeros = _shaped("zero_points", zeros, (np.uint8, *FLOATS), (outputs, blocks))
    if isinstance(g_idx, np.ndarray) and g_idx.shape == (blocks * length,):
        g_idx = g_idx[:features]
    codes = unpack(packed.reshape(outputs, -1), bits)[:, :features]
    return from_codes(codes, scales, zeros, bits=bits, group_size=length, g_idx=g_idx, bias=bias)


def _shaped(name: str, value: Array, dtypes: tuple[Any, ...], shape: tuple[int, ...]) -> Array:
    """Exporters also write these tensors flat."""
    flat_shapes = ((math.prod(shape),), (shape[0], math.prod(shape[1:])))
    if isinstance(value, np.ndarray) and value.shape in flat_shapes:
        value = value.reshape(shape)
    return tensor(name, value, dtypes, shape)


class OnnxFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        with reading(path):
            import onnx

            model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise InvalidArguments(f"cannot read {path}: it holds no graph")
        graphs = list(_graphs(model.graph))
        self._metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.entries = {entry.name: entry for graph in graphs for entry in graph.initializer}
        self._nodes = {
            node.name or node.output[0]: node
            for graph in graphs
            for node in graph.node
            if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits") and node.output
        }
        self.layers = tuple(self._nodes)

    def config(self) -> dict[str, Any]:
        return self._metadata

    def _read(self, entry: Any) -> Array:
        import onnx

        return np.array(onnx.numpy_helper.to_array(entry, str(self._folder)))

    def layer(self, name: str) -> QuantizedWeights:
        require_name("MatMulNBits node", name, self._nodes)
        node = self._nodes[name]
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if prepacked := settings.get("weight_prepacked"):
            raise Unimplemented(f"weight_prepacked={prepacked} is a CUDA layout: export without it")
        weights, scales, *others = [*node.input, *[""] * 6][1:6]
        return from_matmul_nbits(
            self.read(weights),
            self.read(scales),
            *(self.read(other) if other else None for other in others),
            **{key: settings.get(key) for key in ("K", "N", "block_size")},  # type: ignore[arg-type]
            bits=settings.get("bits", 4),
        )


def _graphs(graph: Any) -> Iterator[Any]:
    """A graph, and the bodies of its If and Loop nodes."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs(attribute.g)
