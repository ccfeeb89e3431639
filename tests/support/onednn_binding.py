"""Runs a bench problem on the real oneDNN, through its C API, on the CPU engine."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_void_p

import attrs
import numpy as np

from dnnpy.bench import layouts
from dnnpy.bench.problem import Tensor

_TYPES = dict(f16=1, bf16=2, f32=3, s32=4, s8=5, u8=6, f64=7, f8_e5m2=9, f8_e4m3=10, s4=11, u4=12)
_TYPES.update(e8m0=13, f4_e2m1=14, s64=16)
_ELTWISE = (
    "relu tanh elu square abs sqrt linear soft_relu hardsigmoid logistic exp gelu_tanh swish log "
    "clip clip_v2 pow gelu_erf round mish hardswish"
)
_TWINS = "relu tanh elu sqrt logistic exp clip_v2"
_BINARY = "add mul max min div sub ge gt le lt eq ne select"
_ALGS = {
    **{name: 0x20 + i for i, name in enumerate(_ELTWISE.split())},
    **{f"{name}_use_dst_for_bwd": 0x100 + i for i, name in enumerate(_TWINS.split())},
    **{name: 0x1FFF0 + i for i, name in enumerate(_BINARY.split())},
}
_ARGS = dict(src=1, src_0=1, src_1=2, cond=3, dst=17, weights=33, bias=41, diff_src=129)
_ARGS.update(diff_dst=145, diff_weights=161, diff_bias=169, dropout_mask=509)
_PARAMETERS = {"scales": 4096, "zero_points": 8192, "reductions": 512}
_MODES = {"static": 1, "dynamic_mx": 2, "dynamic_fp": 3}
_FORWARD_TRAINING = 64
_RUNTIME = -(2**63)


class Declined(Exception):
    """oneDNN calls the problem invalid or unimplemented."""


class _Argument(ctypes.Structure):
    _fields_ = (("arg", c_int), ("memory", c_void_p))


def _dims(values):
    return (c_int64 * 12)(*values)


def _argument_id(problem, name):
    for kind, flag in _PARAMETERS.items():
        if name.endswith(kind):
            return flag | _argument_id(problem, name.removesuffix(f"_{kind}"))
    if name.startswith("post_op_"):
        index = int(name.split("_")[2])
        operand = "weights" if problem.post_ops[index].kind == "prelu" else "src_1"
        return 32768 * (index + 1) | _ARGS["cond" if name.endswith("cond") else operand]
    if problem.kind == "concat" and name != "dst":
        return 1024 + int(name.removeprefix("src_"))
    return _ARGS[name]


class OneDnn:
    """Its objects are small, and are left for the process's end to free."""

    def __init__(self, path):
        self._library = ctypes.CDLL(path)
        self._library.dnnl_fmt_tag2str.restype = ctypes.c_char_p
        self._library.dnnl_memory_desc_get_size.restype = c_size_t
        self._tags = {self._library.dnnl_fmt_tag2str(i).decode(): i for i in range(1500, 1, -1)}
        self._engine = self._new("engine_create", 1, c_size_t(0))
        self._stream = self._new("stream_create", self._engine, 1)

    def _call(self, name, *args):
        status = getattr(self._library, f"dnnl_{name}")(*args)
        if status in (2, 3):
            raise Declined(f"{name} gave status {status}")
        assert status == 0, f"dnnl_{name} gave status {status}"

    def _new(self, name, *args):
        handle = c_void_p()
        self._call(name, byref(handle), *args)
        return handle

    def _desc(self, tensor, real=True):
        hidden = 0 if real else tensor.runtime_mask
        dims = [_RUNTIME if hidden >> axis & 1 else dim for axis, dim in enumerate(tensor.dims)]
        head = len(dims), _dims(dims), _TYPES[tensor.dtype]
        if tensor.tag in self._tags:
            return self._new("memory_desc_create_with_tag", *head, self._tags[tensor.tag])
        if tensor.tag and (hidden or not tensor.tag.isalpha()):
            raise Declined(f"there is no tag {tensor.tag}")
        strides = tensor.strides or [
            int(np.prod([dims[ord(inner) - 97] for inner in tensor.tag.partition(letter)[2]]))
            for letter in sorted(tensor.tag)
        ]
        return self._new("memory_desc_create_with_strides", *head, _dims(strides))

    def _attr(self, problem, descs):
        attr, chain = self._new("primitive_attr_create"), self._new("post_ops_create")
        for kind, setter in (
            ("scales", "scales_v3"),
            ("zero_points", "zero_points"),
            ("reductions", "precomputed_reductions"),
        ):
            for arg, quant in getattr(problem, kind).items():
                shape = quant.mask, len(quant.groups), _dims(quant.groups), _TYPES[quant.dtype]
                mode = (0, _MODES[quant.mode]) if kind == "scales" else ()
                target = _argument_id(problem, arg)
                self._call(f"primitive_attr_set_{setter}", attr, target, *shape, *mode)
        for index, op in enumerate(problem.post_ops):
            operand, cond = descs.get(f"post_op_{index}"), descs.get(f"post_op_{index}_cond")
            if op.kind == "sum":
                details = "sum", c_float(op.alpha), int(op.beta), _TYPES.get(op.dtype, 0)
            elif op.kind == "eltwise":
                details = "eltwise", _ALGS[op.alg], c_float(op.alpha), c_float(op.beta)
            elif op.kind == "prelu":
                details = "prelu", op.operand.mask
            else:
                details = "binary_v2", _ALGS[op.alg or "select"], operand, cond
            self._call(f"post_ops_append_{details[0]}", chain, *details[1:])
        self._call("primitive_attr_set_post_ops", attr, chain)
        if problem.dropout:
            mask = descs.get("dropout_mask") or self._desc(Tensor((), "u8", ""))
            self._call("primitive_attr_set_dropout_v2", attr, mask, _TYPES["s64"], 1, 0)
        if problem.kind in ("matmul", "fc") and problem.tensors["src"].dtype == "f32":
            self._call("primitive_attr_set_fpmath_mode_v2", attr, 0, 1)
        return attr

    def _descriptor(self, problem, descs):
        def new(kind, *args):
            given = (descs.get(arg) if isinstance(arg, str) else arg for arg in args)
            return self._new(f"{kind}_primitive_desc_create{'_v2' * (kind == 'binary')}", *given)

        engine, attr, kind = self._engine, self._attr(problem, descs), problem.kind
        alg, numbers = _ALGS.get(problem.alg), (c_float(problem.alpha), c_float(problem.beta))
        forward = engine, _FORWARD_TRAINING
        if kind == "matmul":
            return new(kind, engine, "src", "weights", "bias", "dst", attr)
        if kind == "fc":
            return new("inner_product_forward", *forward, "src", "weights", "bias", "dst", attr)
        if kind == "reorder":
            return new(kind, "src", engine, "dst", engine, attr)
        if kind == "concat":
            sources = (c_void_p * len(problem.sources))(*(descs[n] for n in problem.sources))
            return new(kind, engine, "dst", len(sources), problem.axis, sources, attr)
        if kind == "binary":
            return new(kind, engine, alg, "src_0", "src_1", "cond", "dst", attr)
        if kind == "eltwise":
            return new("eltwise_forward", *forward, alg, "src", "dst", *numbers, attr)
        if kind == "eltwise_backward":
            data = "src" if "src" in descs else "dst"
            hint = new("eltwise_forward", *forward, alg, data, data, *numbers, None)
            return new(kind, engine, alg, "diff_src", "diff_dst", data, *numbers, hint, attr)
        src, weights = (n if n in descs else f"diff_{n}" for n in ("src", "weights"))
        hint = new("inner_product_forward", *forward, src, weights, "diff_bias", "diff_dst", None)
        bias = ("diff_bias",) if kind == "fc_backward_weights" else ()
        name = kind.replace("fc", "inner_product")
        return new(name, engine, src, weights, *bias, "diff_dst", hint, attr)

    def run(self, problem, data):
        """The outputs as logical arrays. A layout left open is taken as row-major."""
        tensors = {
            name: attrs.evolve(t, tag=layouts.spell("abx", len(t.dims))) if t.tag == "any" else t
            for name, t in problem.tensors.items()
        }
        descs = {name: self._desc(tensor, real=False) for name, tensor in tensors.items()}
        primitive = self._new("primitive_create", self._descriptor(problem, descs))
        raw, arguments = {}, []

        def give(number, desc, array):
            memory = self._new("memory_create", desc, self._engine, c_void_p(array.ctypes.data))
            arguments.append(_Argument(number, memory))

        for name, tensor in tensors.items():
            desc = self._desc(tensor)
            size = self._library.dnnl_memory_desc_get_size(desc)
            raw[name] = layouts.pack(tensor, data.get(name), size + 64)
            give(_argument_id(problem, name), desc, raw[name])
        if dropout := problem.dropout:
            for number, dtype, value in (
                (510, "f32", np.float32([dropout.probability])),
                (511, "s64", np.int64([dropout.seed])),
                (507, "s64", np.int64([dropout.offset])),
            ):
                raw[number] = value
                give(number, self._desc(Tensor((1,), dtype, "a")), value)
        array = (_Argument * len(arguments))(*arguments)
        self._call("primitive_execute", primitive, self._stream, len(array), array)
        self._call("stream_wait", self._stream)
        return {name: layouts.unpack(tensors[name], raw[name])[0] for name in problem.outputs}


_load = functools.cache(OneDnn)


def run(path, problem, data):
    return _load(path).run(problem, data)
