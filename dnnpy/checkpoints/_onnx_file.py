"""ONNX files: their MatMulNBits nodes, and the constants that reach them."""

import copy
from collections import ChainMap
from pathlib import Path
from typing import Any

import numpy as np

from .. import InvalidArguments, Unimplemented
from ._checks import Array, reading, require_name
from ._onnx import from_matmul_nbits
from ._tensor_file import TensorFile
from ._weights import QuantizedWeights

_ATTRIBUTES = ("K", "N", "bits", "block_size", "accuracy_level", "weight_prepacked")
_FOLDED_OPERATORS = """
    Add Cast CastLike Concat Constant ConstantOfShape DequantizeLinear Div Expand Flatten Gather
    Identity Mul Neg Reciprocal Reshape Shape Slice Split Squeeze Sub Tile Transpose Unsqueeze
""".split()

Scope = ChainMap[str, Any]
"""For each value that a graph sees, its initializer or its node. A graph's input has None."""


class OnnxFile(TensorFile):
    def __init__(self, path: Path) -> None:
        self._folder = path.parent
        with reading(path):
            import onnx

            model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.HasField("graph"):
            raise InvalidArguments(f"cannot read {path}: it holds no graph")
        self._metadata = {entry.key: entry.value for entry in model.metadata_props}
        versions = [opset.version for opset in model.opset_import if _is_standard(opset)]
        self._opsets = {"": max(versions, default=onnx.defs.onnx_opset_version())}
        self.entries, self.layers = {}, {}
        self._index(model.graph, ChainMap())

    def _index(self, graph: Any, outer: Scope) -> None:
        scope = outer.new_child(dict.fromkeys(value.name for value in graph.input))
        for entry in graph.initializer:
            scope[entry.name] = entry
            _add(self.entries, entry.name, entry)
        for node in graph.node:
            scope.update(dict.fromkeys(node.output, node))
            if (node.domain, node.op_type) == ("com.microsoft", "MatMulNBits") and node.output:
                _add(self.layers, node.name or node.output[0], (node, scope))
            for attribute in node.attribute:
                if attribute.HasField("g"):  # The body of an If or a Loop.
                    self._index(attribute.g, scope)

    def config(self) -> dict[str, Any]:
        return self._metadata

    def decode(self, entry: Any) -> Array:
        return np.array(self._to_array(entry))

    def _to_array(self, entry: Any) -> Array:
        import onnx

        if entry.external_data:  # onnx would keep what it reads in the model.
            entry = copy.copy(entry)
        array: Array = onnx.numpy_helper.to_array(entry, str(self._folder))
        return array

    def layer(self, name: str) -> QuantizedWeights:
        require_name("MatMulNBits node", name, self.layers)
        node, scope = self.layers[name]
        settings = {attribute.name: attribute.i for attribute in node.attribute}
        if prepacked := settings.get("weight_prepacked"):
            raise Unimplemented(f"weight_prepacked={prepacked} is a CUDA layout: export without it")
        if others := [key for key in settings if key not in _ATTRIBUTES] + node.input[6:]:
            raise Unimplemented(f"the attribute or input {others[0]!r} is not supported")
        weights, scales, *optional = [*node.input, *[""] * 6][1:6]
        return from_matmul_nbits(
            self._constant(weights, scope),
            np.array(self._constant(scales, scope)),
            *(np.array(self._constant(other, scope)) if other else None for other in optional),
            **{key: settings.get(key) for key in ("K", "N", "block_size")},  # type: ignore[arg-type]
            bits=settings.get("bits", 4),
        )

    def _constant(self, name: str, scope: Scope) -> Array:
        """An initializer, or what nodes make of initializers and constants."""
        import onnx

        require_name("tensor", name, scope)
        source = scope[name]
        if source is None:
            raise Unimplemented(f"{name!r} is an input of the graph, but weights must be constant")
        with reading(f"tensor {name!r}"):
            if isinstance(source, onnx.TensorProto):
                return self._to_array(source)
            if not _is_standard(source) or source.op_type not in _FOLDED_OPERATORS:
                raise Unimplemented(
                    f"{name!r} comes from a {source.op_type} node, which is not supported: "
                    "fold the model's constants first"
                )
            if source.op_type == "Constant" and source.attribute[0].HasField("t"):
                return self._to_array(source.attribute[0].t)  # It may lie in an external file.
            from onnx.reference import ReferenceEvaluator

            inputs = {other: self._constant(other, scope) for other in source.input if other}
            graph = onnx.helper.make_graph([source], name, [], [])
            graph.node[0].domain = ""
            return np.asarray(ReferenceEvaluator(graph, self._opsets).run([name], inputs)[0])


def _is_standard(node_or_opset: Any) -> bool:
    return node_or_opset.domain in ("", "ai.onnx")


def _add(table: dict[str, Any], name: str, value: Any) -> None:
    """Names may repeat, as in the branches of an If: later ones become name#2, name#3."""
    unique, copies = name, 1
    while unique in table:
        copies += 1
        unique = f"{name}#{copies}"
    table[unique] = value
