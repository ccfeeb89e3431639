"""Problems for the GPU benchmark: one set of random data for dnnpy, its peers and float64."""

import functools

import numpy as np
import torch
from _timing import call_timer, clone, copies_for, torch_timer

import dnnpy as dnn
from dnnpy.post_ops import Binary, Eltwise

TORCH_TYPES = {
    "f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "s8": torch.int8,
    "s32": torch.int32, "f8_e4m3": torch.float8_e4m3fn,
}  # fmt: skip
GROUP = 128
_CHECKED_ROWS = 256


def upload(stream, tensor, desc):
    """A memory with the bytes of a contiguous torch tensor."""
    raw = tensor.flatten().view(torch.uint8).cpu().numpy()
    return dnn.Memory.from_numpy(stream.engine, raw).view(desc)


def random(dims, dtype):
    if dtype == "s8":
        return torch.randint(-128, 128, dims, dtype=torch.int8, device="cuda")
    return torch.randn(dims, device="cuda").to(TORCH_TYPES[dtype])


def worst_error(stream, bound, dst, src, weights, finish=lambda x, rows: x):
    """The largest error of any element in a sample of rows, over what its type may round away.

    1 is one rounding of the exact value plus one of a value of typical size, so that a few pass.
    """
    raw = dst.view(dnn.MemoryDesc((dst.desc.nbytes,), "u8"))
    raw.write(stream, np.full(dst.desc.nbytes, 255, np.uint8))
    bound(stream).wait()
    result = torch.tensor(raw.numpy()).cuda().view(TORCH_TYPES[dst.desc.dtype]).view(dst.desc.dims)
    rows = torch.randperm(src.shape[-2], device="cuda")[:_CHECKED_ROWS]
    exact = finish(src.double()[..., rows, :] @ weights.double(), rows)
    error = (result[..., rows, :].double() - exact).abs()
    if dst.desc.dtype == "s32":
        return float("inf") if error.any() else 0.0
    unit = torch.finfo(result.dtype).eps / 2
    return (error / (exact.abs() + exact.std()) / unit).nan_to_num(float("inf")).max().item()


class Int4Layer:
    """u4 weights with zero points, in groups of 128."""

    def __init__(self, stream, k, n, dtype="f16"):
        self.stream, self.k, self.n, self.dtype = stream, k, n, dtype
        self.codes = torch.randint(0, 16, (k, n), dtype=torch.uint8, device="cuda")
        self.zeros = torch.randint(6, 10, (k // GROUP, n), dtype=torch.uint8, device="cuda")
        self.scales = (torch.rand(k // GROUP, n, device="cuda") / 200 + 0.002).to(
            TORCH_TYPES[dtype]
        )
        centred = self.codes.view(-1, GROUP, n).double() - self.zeros[:, None]
        self.exact = (centred * self.scales[:, None]).view(k, n)
        self.nbytes = k * n // 2 + k // GROUP * n * 5 // 2

    @staticmethod
    def descriptor(engine, m, k, n, dtype="f16", fused=False, impl=None):
        dst = dnn.MemoryDesc((m, n), dtype)
        attr = dnn.Attr(
            scales={"weights": dnn.Quant(3, (GROUP, 1), dtype, tag="any")},
            zero_points={"weights": dnn.Quant(3, (GROUP, 1), "u4", tag="any")},
            post_ops=[Eltwise("swish", 1), Binary("mul", dst)] * fused,
        )
        src, weights = dnn.MemoryDesc((m, k), dtype), dnn.MemoryDesc((k, n), "u4", "any")
        bias = dnn.MemoryDesc((1, n), dtype) if fused else None
        return dnn.MatmulDesc(engine, src, weights, dst, bias, attr, impl=impl)

    @functools.cached_property
    def packed_copies(self):
        args = self.descriptor(self.stream.engine, 1, self.k, self.n, self.dtype).args
        packed = {}
        for name, tensor in (
            ("weights", self.codes[:, 0::2] | self.codes[:, 1::2] << 4),
            ("weights_zero_points", self.zeros[:, 0::2] | self.zeros[:, 1::2] << 4),
            ("weights_scales", self.scales),
        ):
            plain = upload(self.stream, tensor, dnn.MemoryDesc(args[name].dims, args[name].dtype))
            packed[name] = dnn.reorder(self.stream, plain, args[name])
        return [
            {name: clone(self.stream, memory) for name, memory in packed.items()}
            for _ in range(copies_for(self.nbytes))
        ]

    def prepare(self, m, fused=False, impl=None):
        pd = self.descriptor(self.stream.engine, m, self.k, self.n, self.dtype, fused, impl)
        return prepare(
            self.stream, pd, random((m, self.k), self.dtype), self.exact, self.packed_copies
        )

    def cublas(self, m):
        weights = self.exact.T.to(torch.bfloat16).contiguous()
        copies = [weights.clone() for _ in range(copies_for(weights.nbytes))]
        src = random((m, self.k), "bf16")
        return torch_timer([functools.partial(torch.nn.functional.linear, src, w) for w in copies])

    def torch_int4(self, m):
        codes = self.codes.T
        packed = torch._convert_weight_to_int4pack(
            (codes[:, 0::2] << 4 | codes[:, 1::2]).contiguous(), 8
        )
        offsets = (8 - self.zeros.float()) * self.scales
        parameters = torch.stack((self.scales.float(), offsets), -1).to(torch.bfloat16)
        src = random((m, self.k), "bf16")
        return torch_timer(
            [
                functools.partial(
                    torch._weight_int4pack_mm, src, packed.clone(), GROUP, parameters.clone()
                )
                for _ in range(copies_for(self.nbytes))
            ]
        )


class Dense:
    """`tag` is the weights' layout: row-major, or "ba" / "acb" for K innermost."""

    def __init__(self, stream, dims, dtype, dst_dtype=None, transposed=False):
        *batch, m, k, n = dims
        self.stream, self.shape = stream, (dims, dtype, dst_dtype, transposed)
        self.src = random((*batch, m, k), dtype)
        stored = random((*batch, n, k) if transposed else (*batch, k, n), dtype)
        self.weights = stored.mT if transposed else stored
        first = upload(stream, stored, self.descriptor(stream.engine, *self.shape).args["weights"])
        count = copies_for(stored.nbytes + self.src.nbytes)
        self.copies = [{"weights": clone(stream, first)} for _ in range(count)]

    @staticmethod
    def descriptor(
        engine, dims, dtype, dst_dtype=None, transposed=False, fused=False, impl=None, **modes
    ):
        *batch, m, k, n = dims
        tag = ("acb" if batch else "ba") if transposed else None
        dst = dnn.MemoryDesc((*batch, m, n), dst_dtype or dtype)
        return dnn.MatmulDesc(
            engine,
            dnn.MemoryDesc((*batch, m, k), dtype),
            dnn.MemoryDesc((*batch, k, n), dtype, tag),
            dst,
            dnn.MemoryDesc((1, n), dtype) if fused else None,
            dnn.Attr(post_ops=[Eltwise("swish", 1), Binary("mul", dst)] * fused, **modes),
            impl=impl,
        )

    def prepare(self, **options):
        pd = self.descriptor(self.stream.engine, *self.shape, **options)
        return prepare(self.stream, pd, self.src, self.weights, self.copies)

    def peer(self, multiply=torch.matmul):
        return torch_timer(
            [functools.partial(multiply, self.src, self.weights.clone()) for _ in self.copies]
        )


def prepare(stream, pd, src, exact_weights, weight_copies):
    """The kernel's name, a timer of its calls, and its worst error."""
    args = {
        "src": upload(stream, src, pd.args["src"]),
        "dst": dnn.Memory(stream.engine, pd.args["dst"]),
    }
    sides = {n: random(d.dims, d.dtype) for n, d in pd.args.items() if n in ("bias", "post_op_1")}
    args |= {name: upload(stream, tensor, pd.args[name]) for name, tensor in sides.items()}

    def finish(x, rows):
        if not sides:
            return x
        return torch.nn.functional.silu(x + sides["bias"]) * sides["post_op_1"][rows]

    primitive = pd.create()
    calls = [primitive.bind(**args, **copy) for copy in weight_copies]
    error = worst_error(stream, calls[-1], args["dst"], src, exact_weights, finish)
    return {"impl": pd.impl, "timer": call_timer(stream, calls), "error": error}
