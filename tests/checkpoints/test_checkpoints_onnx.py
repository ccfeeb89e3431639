"""The ways in which an ONNX graph brings a MatMulNBits node its constants."""

import numpy as np
import pytest
from checkpoint_harness import random_nbits, save_onnx, with_onnxruntime
from numpy.testing import assert_array_equal

import dnnpy as dnn
from dnnpy.checkpoints import Checkpoint

onnx = pytest.importorskip("onnx")
node = onnx.helper.make_node


def constant(name, array):
    return node("Constant", [], [name], value=onnx.numpy_helper.from_array(array, name))


def route(kind, name, array):
    """The initializers and nodes that give `name` the value `array`."""
    shape = node("Constant", [], ["shape"], value_ints=array.shape)
    return {
        "Constant": ({}, [constant(name, array)]),
        "Identity": ({"a": array}, [node("Identity", ["a"], [name])]),
        "Reshape": ({"a": array.reshape(1, -1)}, [shape, node("Reshape", ["a", "shape"], [name])]),
        "Transpose": ({"a": array.T.copy()}, [node("Transpose", ["a"], [name])]),
        "Concat": ({"a": array[:2], "b": array[2:]}, [node("Concat", ["a", "b"], [name], axis=0)]),
        "Cast": (
            {"axes": np.array([0])},
            [
                constant("a", array[None].astype(np.float16)),
                node("Squeeze", ["a", "axes"], ["b"]),
                node("Cast", ["b"], [name], to=onnx.helper.np_dtype_to_tensor_dtype(array.dtype)),
            ],
        ),
    }[kind]


@pytest.mark.parametrize("name", ["B", "scales", "zero_points"])
@pytest.mark.parametrize("kind", ["Constant", "Identity", "Reshape", "Transpose", "Concat", "Cast"])
def test_constants_may_arrive_through_nodes(tmp_path, rng, kind, name):
    tensors, attributes = random_nbits(rng)
    initializers, nodes = route(kind, name, tensors.pop(name))
    path = save_onnx(tmp_path / "m.onnx", tensors | initializers, attributes, nodes)
    weights = Checkpoint(path).layer("up").dequantize()
    assert_array_equal(weights.T, with_onnxruntime(path, np.eye(40)))


@pytest.mark.parametrize(
    ("source", "attribute", "message"),
    [
        (node("Identity", ["x"], ["scales"]), {}, "'x' is an input of the graph"),
        (node("RandomNormal", [], ["scales"], shape=[5, 3]), {}, "from a RandomNormal node"),
        (constant("scales", np.ones((5, 3), "f4")), {"transB": 1}, "'transB' is not supported"),
    ],
)
def test_what_is_not_a_known_constant_is_refused(tmp_path, rng, source, attribute, message):
    tensors, attributes = random_nbits(rng)
    del tensors["scales"]
    path = save_onnx(tmp_path / "m.onnx", tensors, attributes | attribute, [source])
    with pytest.raises(dnn.Unimplemented, match=message):
        Checkpoint(path).layer("up")


def test_branches_that_share_names_keep_their_own_weights(tmp_path, rng):
    paths = [save_onnx(tmp_path / f"{i}.onnx", *random_nbits(rng)) for i in range(2)]
    model = onnx.load(paths[0])
    first, second = (onnx.load(path).graph for path in paths)
    del model.graph.node[:], model.graph.initializer[:], first.input[:], second.input[:]
    model.graph.node.append(node("If", ["x"], ["y"], else_branch=first, then_branch=second))
    onnx.save(model, tmp_path / "m.onnx")
    checkpoint = Checkpoint(tmp_path / "m.onnx")
    for name, path in zip(("up", "up#2"), paths, strict=True):
        weights = checkpoint.layer(name).dequantize()
        assert_array_equal(weights.T, with_onnxruntime(path, np.eye(40)))
