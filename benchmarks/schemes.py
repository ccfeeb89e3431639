"""Every quantization scheme on one large layer, and grouped matmuls, on an NVIDIA GPU.

    python benchmarks/schemes.py [--schemes NAME ...] [--rows 1 16 ...] [--experts NAME ...]

A layer's cell has its time in µs; up to 16 rows, that over the time of a plain read of its weights;
and its speed against cuBLAS bf16. Experts race torch._grouped_mm in bf16. All run in CUDA graphs,
on cold weights of random bits. Each result is checked against the generic kernels, which the tests
judge by float64. --compile only fills the disk cache, so that processes can share that work.
"""

import argparse
import functools

import numpy as np
from _timing import copies_for, time_calls, time_plain_read, time_torch

import dnnpy as dnn
from dnnpy import MemoryDesc, Quant

K, N = 4096, 14336
NF4 = np.tan(np.linspace(-1, 1, 16)) / np.tan(1)


def by(rows, dtype, columns=1, mask=0b11):
    return {"weights": Quant(mask, (rows, columns), dtype, tag="any")}


def k_quant(group, dtype, has_mins):
    levels = {"scales": by(group, dtype), "super_scales": by(256, "f16")}
    return levels | ({"mins": by(group, dtype), "super_mins": by(256, "f16")} if has_mins else {})


PER_TOKEN, FP8_BLOCKS = {"src": Quant(0b01)}, by(128, "f32", 128)
FP8_BOTH, PER_TENSOR = {"src": Quant(0b11, (1, 128))} | FP8_BLOCKS, {"weights": Quant()}
SCHEMES = {
    "W4A16": ("bf16", "u4", {"scales": by(128, "bf16"), "zero_points": by(128, "u4")}),
    "W4A16/32": ("bf16", "u4", {"scales": by(32, "bf16"), "zero_points": by(32, "u4")}),
    "W8A8": ("s8", "s8", {"scales": PER_TOKEN | {"weights": Quant(0b10)}}),
    "W4A8": ("s8", "s4", {"scales": PER_TOKEN | by(128, "f16")}),
    "fp8": ("f8_e4m3", "f8_e4m3", {"scales": FP8_BOTH, "accumulation": "relaxed"}),
    "fp8A16": ("bf16", "f8_e4m3", {"scales": FP8_BLOCKS}),
    "NVFP4": ("bf16", "f4_e2m1", {"scales": by(16, "f8_e4m3"), "super_scales": PER_TENSOR}),
    "MXFP4": ("bf16", "f4_e2m1", {"scales": by(32, "e8m0")}),
    "NF4": ("bf16", "u4", {"scales": by(64, "f32"), "codebooks": {"weights": NF4}}),
    "Q2_K": ("bf16", "u4", k_quant(16, "u4", has_mins=True)),
    "Q4_K": ("bf16", "u4", k_quant(32, "u8", has_mins=True)),
    "Q6_K": ("bf16", "s8", k_quant(16, "s8", has_mins=False)),
}
EXPERTS = {
    "mixtral-32": (32, 8, 4096, 14336),
    "mixtral-8192": (8192, 8, 4096, 14336),
    "qwen-128": (128, 128, 2048, 768),
    "qwen-32768": (32768, 128, 2048, 768),
}
"""Rows, experts, K and N."""


@functools.cache
def engine():
    return dnn.Engine("gpu", runtime="cuda")


def layer(scheme, m):
    src, weights, attr = SCHEMES[scheme]
    descs = MemoryDesc((m, K), src), MemoryDesc((K, N), weights, "any"), MemoryDesc((m, N), "bf16")
    return dnn.MatmulDesc(engine(), *descs, attr=dnn.Attr(**attr))


def experts(name, weights):
    m, groups, k, n = EXPERTS[name]
    attr = dnn.Attr(by(128, "bf16", mask=0b111), by(128, "u4", mask=0b111))
    descs = MemoryDesc((m, k), "bf16"), MemoryDesc((groups, k, n), weights, "any")
    dst = MemoryDesc((m, n), "bf16")
    return dnn.GroupedMatmulDesc(engine(), *descs, dst, attr=attr if weights == "u4" else None)


def generic_twin(pd):
    """The same problem, on the same layouts."""
    descs = {name: pd.args[name] for name in ("src", "weights", "dst")}
    modes = {}
    for field in ("scales", "zero_points", "super_scales", "mins", "super_mins"):
        modes[field] = {
            name: Quant(q.mask, q.groups, q.dtype, tag=pd.args[f"{name}_{field}"].tag)
            for name, q in getattr(pd.attr, field).items()
        }
    attr = dnn.Attr(**modes, codebooks=pd.attr.codebooks)
    return type(pd)(engine(), **descs, attr=attr, impl="generic:gemm:tiled")


def random_bytes(torch, name, desc):
    """Of finite numbers, and of scales that are near each other."""
    count = desc.nbytes * 8 // desc.dtype.bits
    if desc.dtype in ("bf16", "f16", "f32", "f8_e4m3"):
        is_scale = name.endswith(("scales", "mins"))
        values = (
            torch.rand(count, device="cuda") + 0.5
            if is_scale
            else torch.randn(count, device="cuda")
        )
        types = {"bf16": "bfloat16", "f16": "float16", "f32": "float32", "f8_e4m3": "float8_e4m3fn"}
        return values.to(getattr(torch, types[desc.dtype])).view(torch.uint8)
    low, high = (126, 129) if desc.dtype == "e8m0" else (0, 256)
    return torch.randint(low, high, (desc.nbytes,), dtype=torch.uint8, device="cuda")


def measure(torch, pd, **given):
    """The time of a call in µs, and the bytes of its weights."""

    def memories(tensors):
        return {n: dnn.Memory.from_dlpack(engine(), t).view(pd.args[n]) for n, t in tensors.items()}

    stream = dnn.Stream.from_cuda(engine(), torch.cuda.current_stream())
    tensors = {n: random_bytes(torch, n, d) for n, d in pd.args.items() if n not in given} | given
    results = []
    for each in (generic_twin(pd), pd):
        tensors["dst"].fill_(255)
        each.create().execute(stream, **memories(tensors))
        results.append(tensors["dst"].view(torch.bfloat16).float())
    error = (results[1] - results[0]).abs() / (results[0].abs() + results[0].std())
    if not error.max() < 2**-5:
        raise SystemExit(f"{pd} is wrong by {error.max():.2g} of a typical value")
    weights = {name: t for name, t in tensors.items() if name.startswith("weights")}
    nbytes = sum(t.nbytes for t in weights.values())
    copies = [{n: t.clone() for n, t in weights.items()} for _ in range(copies_for(nbytes))]
    calls = [pd.create().bind(**memories(tensors | copy)) for copy in copies]
    return time_calls(stream, calls, 3), nbytes


def time_scaled_mm(torch, m):
    """The peer of fp8, with scales of 1 x 128 and 128 x 128."""
    src, weights = (torch.randn(rows, K, device="cuda").to(torch.float8_e4m3fn) for rows in (m, N))
    by_token = torch.rand(K // 128, m, device="cuda").T
    by_block = torch.rand(N // 128, K // 128, device="cuda").T
    multiply = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16)
    copies = [weights.clone().T for _ in range(copies_for(weights.nbytes))]
    return time_torch([functools.partial(multiply, src, w, by_token, by_block) for w in copies], 3)


def time_layers(torch, schemes, rows):
    weights = [torch.randn(N, K, device="cuda").bfloat16() for _ in range(copies_for(2 * N * K))]
    cublas = {}
    for m in rows:
        src = torch.randn(m, K, device="cuda").bfloat16()
        cublas[m] = time_torch([functools.partial(torch.mm, src, each.T) for each in weights], 3)
    print(f"| scheme | M = {' | '.join(map(str, rows))} |\n{'|---' * (len(rows) + 1)}|")
    print("| cuBLAS bf16 |", " | ".join(f"{cublas[m]:.1f}" for m in rows), "|", flush=True)
    cells = ("" if m % 16 else f"{time_scaled_mm(torch, m):.1f}" for m in rows)
    print("| torch._scaled_mm, for fp8 |", " | ".join(cells), "|", flush=True)
    read_time = functools.cache(functools.partial(time_plain_read, dnn.Stream(engine())))
    for scheme in schemes:
        cells = []
        for m in rows:
            time, nbytes = measure(torch, layer(scheme, m))
            read = f"{time / read_time(nbytes):.2f}, " if m <= 16 else ""
            cells.append(f"{time:.1f}, {read}{cublas[m] / time:.2f}x")
        print(f"| {scheme} |", " | ".join(cells), "|", flush=True)


def time_experts(torch, names):
    print("\n| experts | torch | bf16 | u4 |\n|---|---|---|---|")
    for name in names:
        m, groups, k, n = EXPERTS[name]
        choices = np.random.default_rng(0).integers(0, groups, m)
        offsets = torch.tensor(np.bincount(choices, minlength=groups).cumsum()).int().cuda()
        src = torch.randn(m, k, device="cuda").bfloat16()
        weights = [torch.randn(groups, n, k, device="cuda", dtype=src.dtype) for _ in range(2)]
        peer = time_torch(
            [functools.partial(torch._grouped_mm, src, w.mT, offsets) for w in weights]
        )
        times = (measure(torch, experts(name, t), offsets=offsets)[0] for t in ("bf16", "u4"))
        cells = (f"{time:.1f}, {peer / time:.2f}x" for time in times)
        print(f"| {name} | {peer:.1f} |", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--schemes", nargs="*", choices=SCHEMES, default=SCHEMES)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 64, 128, 2048])
    parser.add_argument("--experts", nargs="*", choices=EXPERTS, default=EXPERTS)
    parser.add_argument("--compile", action="store_true")
    options = parser.parse_args()
    if options.compile:
        layers = [layer(scheme, m) for scheme in options.schemes for m in options.rows]
        for pd in layers + [experts(name, t) for name in options.experts for t in ("bf16", "u4")]:
            pd.create(), generic_twin(pd).create()
        return
    import torch

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}: {K} x {N}, in µs\n")
    if options.schemes:
        time_layers(torch, options.schemes, options.rows)
    time_experts(torch, options.experts)


if __name__ == "__main__":
    main()
