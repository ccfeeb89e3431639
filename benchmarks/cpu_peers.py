"""CLBlast and oneDNN through ctypes, for cpu_gemm.py.

Each function prepares one product and returns a `Contender`. The constants come from
clblast_c.h and dnnl_types.h.
"""

import ctypes
import ctypes.util
import os
from collections.abc import Callable
from ctypes import byref, c_float, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl
import pyopencl.array


class Contender(NamedTuple):
    run: Callable[[], object]  # returns when the product is complete
    result: Callable[[], np.ndarray]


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


F32, U8, U4 = 3, 6, 12
TAG_ANY, TAG_AB = 1, 3
SRC, DST, WEIGHTS, SCALES, ZERO_POINTS = 1, 17, 33, 4096, 8192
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


def onednn(
    src: np.ndarray, weights: np.ndarray, quantization: tuple[np.ndarray, np.ndarray] | None = None
) -> Contender | None:
    """f32 weights or, given (scales, zero points), u4 codes; packed as oneDNN prefers."""
    if not (path := os.environ.get("DNNPY_ONEDNN")):
        return None
    api = _load(path)
    (m, k), n = src.shape, weights.shape[1]
    src_desc, dst_desc = api.desc((m, k), F32), api.desc((m, n), F32)
    dst = np.full((m, n), np.nan, np.float32)
    memories = {SRC: api.memory(src_desc, src.astype(np.float32)), DST: api.memory(dst_desc, dst)}
    attr, dtype = api.create("primitive_attr_create"), F32
    if quantization:
        scales, zero_points = quantization
        dtype, weights = U4, (weights[:, ::2] | weights[:, 1::2] << 4).astype(np.uint8)
        groups = (c_int64 * 12)(k // len(scales), 1)
        api.call("primitive_attr_set_fpmath_mode_v2", attr, 0, 1)
        api.call("primitive_attr_set_scales", attr, WEIGHTS, 0b11, 2, groups, F32)
        api.call("primitive_attr_set_zero_points", attr, WEIGHTS, 0b11, 2, groups, U8)
        for index, code, values in (
            (SCALES, F32, scales.astype(np.float32)),
            (ZERO_POINTS, U8, zero_points.astype(np.uint8)),
        ):
            memories[index | WEIGHTS] = api.memory(api.desc(values.shape, code), values)
    descs = (src_desc, api.desc((k, n), dtype, TAG_ANY), None, dst_desc)
    pd = api.create("matmul_primitive_desc_create", api.engine, *descs, attr)

    plain = api.desc((k, n), dtype)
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
