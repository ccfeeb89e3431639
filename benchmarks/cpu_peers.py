"""cpu_gemm.py's peers: OpenVINO and onnxruntime, and CLBlast and oneDNN through ctypes.

Each function prepares one product and returns a `Contender`. The constants come from
clblast_c.h and dnnl_types.h.
"""

import ctypes
import ctypes.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnxruntime
import pyopencl as cl
import pyopencl.array
from onnx import TensorProto, helper, numpy_helper

TURN_SECONDS = 0.1


class Contender(NamedTuple):
    run: Callable[[], object]  # returns when the product is complete
    result: Callable[[], np.ndarray]

    def first_result(self) -> np.ndarray:
        self.run()
        return self.result()

    def turn(self) -> float:
        """The median time of a burst of runs."""
        samples: list[float] = []
        while len(samples) < 3 or sum(samples) < TURN_SECONDS:
            start = time.perf_counter()
            self.run()
            samples.append(time.perf_counter() - start)
        return statistics.median(samples)


class Apart:
    """A contender in another process. OpenVINO would share TBB's threads with Intel's OpenCL."""

    def __init__(self, make: Callable[..., Contender], *arguments: Any) -> None:
        self._number = _other_process().submit(_keep, make, *arguments).result()

    def first_result(self) -> np.ndarray:
        return _other_process().submit(_ask, self._number, Contender.first_result).result()

    def turn(self) -> float:
        return _other_process().submit(_ask, self._number, Contender.turn).result()


_kept: list[Contender] = []


@cache
def _other_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _keep(make: Callable[..., Contender], *arguments: Any) -> int:
    _kept.append(make(*arguments))
    return len(_kept) - 1


def _ask(number: int, method: Callable[[Contender], Any]) -> Any:
    return method(_kept[number])


class Int4Layer(NamedTuple):
    """Codes are [N, K], and scales and zero points [N, groups]."""

    codes: np.ndarray
    scales: np.ndarray
    zero_points: np.ndarray

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]


def _nibbles(codes: np.ndarray) -> np.ndarray:
    codes = np.pad(codes, ((0, 0), (0, codes.shape[1] % 2)))
    return (codes[:, ::2] | codes[:, 1::2] << 4).astype(np.uint8)


def openvino_int4(src: np.ndarray, layer: Int4Layer, precision: str, src_group: int) -> Contender:
    """The graph that NNCF writes. With a `src_group`, activations are quantized to int8."""
    # Only here, as Intel's OpenCL runtime does not start on the older TBB that OpenVINO loads.
    import openvino
    from openvino import opset13

    n, k = layer.codes.shape

    def constant(codes: np.ndarray, *dims: int) -> Any:
        tensor = openvino.Tensor(openvino.Type.u4, dims)
        tensor.data[:] = _nibbles(codes.reshape(1, -1)).ravel()
        return opset13.convert(opset13.constant(tensor), "f16")

    centred = opset13.subtract(
        constant(layer.codes, n, k // layer.group, layer.group),
        constant(layer.zero_points, n, k // layer.group, 1),
    )
    scaled = opset13.multiply(centred, opset13.constant(layer.scales[..., None].astype(np.float16)))
    weights = opset13.convert(opset13.reshape(scaled, np.array([n, k]), False), "f32")
    given = opset13.parameter(src.shape, np.float32)
    model = openvino.Model([opset13.matmul(given, weights, False, True)], [given])
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": precision,
        "DYNAMIC_QUANTIZATION_GROUP_SIZE": str(src_group),
    }
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    request.set_input_tensor(openvino.Tensor(src))
    return Contender(
        lambda: request.infer(share_outputs=True), lambda: request.get_output_tensor().data
    )


def onnxruntime_int4(src: np.ndarray, layer: Int4Layer, accuracy_level: int) -> Contender:
    """MatMulNBits. Level 4 quantizes activations to int8."""
    n, k = layer.codes.shape
    constants = {
        "codes": _nibbles(layer.codes).reshape(n, k // layer.group, -1),
        "scales": layer.scales.astype(np.float32).ravel(),
        "zero_points": _nibbles(layer.zero_points).ravel(),
    }
    sizes = {"K": k, "N": n, "bits": 4, "block_size": layer.group, "accuracy_level": accuracy_level}
    node = helper.make_node(
        "MatMulNBits", ["src", *constants], ["dst"], domain="com.microsoft", **sizes
    )
    dst = np.full((len(src), n), np.nan, np.float32)
    ends = (
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape)]
        for name, array in (("src", src), ("dst", dst))
    )
    tensors = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "layer", *ends, tensors)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    binding = session.io_binding()
    binding.bind_cpu_input("src", src)
    binding.bind_ortvalue_output("dst", onnxruntime.OrtValue.ortvalue_from_numpy(dst))
    return Contender(lambda: session.run_with_iobinding(binding), lambda: dst)


def clblast(queue: cl.CommandQueue, src: np.ndarray, weights: np.ndarray) -> Contender | None:
    path = ctypes.util.find_library("clblast")
    if path is None:
        return None
    sgemm = ctypes.CDLL(path).CLBlastSgemm
    (m, k), n = src.shape, weights.shape[1]
    dst = np.full((m, n), np.nan, np.float32)
    a, b, c = (pyopencl.array.to_device(queue, values) for values in (src, weights, dst))
    row_major, as_stored = 101, 111

    def matrix(array: Any) -> tuple[c_void_p, c_size_t, c_size_t]:
        return c_void_p(array.data.int_ptr), c_size_t(0), c_size_t(array.shape[1])

    def run() -> None:
        problem = (row_major, as_stored, as_stored, *map(c_size_t, (m, n, k)))
        operands = (c_float(1), *matrix(a), *matrix(b), c_float(0), *matrix(c))
        if status := sgemm(*problem, *operands, byref(c_void_p(queue.int_ptr)), None):
            raise RuntimeError(f"CLBlastSgemm returned {status}")
        queue.finish()

    return Contender(run, c.get)


F32 = 3
TAG_ANY, TAG_AB = 1, 3
SRC, DST, WEIGHTS = 1, 17, 33
QUERY_WEIGHTS = 131


class _Argument(ctypes.Structure):
    _fields_ = (("index", ctypes.c_int), ("memory", c_void_p))


class _OneDnn:
    def __init__(self, path: str) -> None:
        # A link namespace of its own: libdnnl may need a newer libstdc++ than numpy has loaded.
        dlmopen = ctypes.CDLL(None).dlmopen
        dlmopen.restype = c_void_p
        handle = dlmopen(ctypes.c_long(-1), os.fsencode(path), os.RTLD_NOW)
        if not handle:
            raise SystemExit(f"DNNPY_ONEDNN={path} cannot be loaded: it must name libdnnl")
        self.library = ctypes.CDLL(path, handle=handle)
        self.library.dnnl_primitive_desc_query_md.restype = c_void_p
        self.engine = self.create("engine_create", 1, c_size_t(0))
        self.stream = self.create("stream_create", self.engine, 1)

    def call(self, function: str, *arguments: Any) -> None:
        if status := getattr(self.library, f"dnnl_{function}")(*arguments):
            raise RuntimeError(f"dnnl_{function} returned {status}")

    def create(self, function: str, *arguments: Any) -> c_void_p:
        handle = c_void_p()
        self.call(function, byref(handle), *arguments)
        return handle

    def desc(self, dims: tuple[int, ...], dtype: int, tag: int = TAG_AB) -> c_void_p:
        return self.create("memory_desc_create_with_tag", 2, (c_int64 * 12)(*dims), dtype, tag)

    def memory(self, desc: c_void_p, values: np.ndarray | None = None) -> c_void_p:
        memory = self.create("memory_create", desc, self.engine, c_void_p(-1))
        if values is not None:
            ctypes.memmove(self.address(memory), values.tobytes(), values.nbytes)
        return memory

    def address(self, memory: c_void_p) -> c_void_p:
        address = c_void_p()
        self.call("memory_get_data_handle", memory, byref(address))
        return address

    def bind(self, pd: c_void_p, memories: dict[int, c_void_p]) -> Callable[[], None]:
        primitive = self.create("primitive_create", pd)
        arguments = (_Argument * len(memories))(*memories.items())

        def run() -> None:
            self.call("primitive_execute", primitive, self.stream, len(memories), arguments)
            self.call("stream_wait", self.stream)

        return run


_load = cache(_OneDnn)


def onednn(src: np.ndarray, weights: np.ndarray) -> Contender | None:
    """f32, with the weights packed as oneDNN prefers."""
    if not (path := os.environ.get("DNNPY_ONEDNN")):
        return None
    api = _load(path)
    (m, k), n = src.shape, weights.shape[1]
    src_desc, dst_desc = api.desc((m, k), F32), api.desc((m, n), F32)
    dst = np.full((m, n), np.nan, np.float32)
    memories = {SRC: api.memory(src_desc, src.astype(np.float32)), DST: api.memory(dst_desc, dst)}
    descs = (src_desc, api.desc((k, n), F32, TAG_ANY), None, dst_desc)
    pd = api.create("matmul_primitive_desc_create", api.engine, *descs, None)

    plain = api.desc((k, n), F32)
    packed = c_void_p(api.library.dnnl_primitive_desc_query_md(pd, QUERY_WEIGHTS, 0))
    memories[WEIGHTS] = unpacked = api.memory(plain, weights)
    if not api.library.dnnl_memory_desc_equal(plain, packed):
        memories[WEIGHTS] = api.memory(packed)
        layouts = (plain, api.engine, packed, api.engine, None)
        pack = api.create("reorder_primitive_desc_create", *layouts)
        api.bind(pack, {SRC: unpacked, DST: memories[WEIGHTS]})()

    def result() -> np.ndarray:
        ctypes.memmove(dst.ctypes.data, api.address(memories[DST]), dst.nbytes)
        return dst

    return Contender(api.bind(pd, memories), result)
