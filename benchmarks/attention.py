"""Times attention beside torch's SDPA, and checks each result against float64.

    python benchmarks/attention.py gpu    # bf16, in CUDA graphs, beside cuDNN and FlashAttention-2
    python benchmarks/attention.py cpu    # f32 and bf16, beside its fused CPU kernel

--every-kernel times each of our kernels that suits a case, and --match picks cases by name.
"""

import argparse
import contextlib
import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import dnnpy as dnn

PAGE = 16
COLD_BYTES = {"cuda": 300 * 2**20, "cpu": 100 * 2**20}
"""Decoding takes turns among so many bytes of caches, so that they come from memory."""
CACHE_TYPES = {"s8": (torch.int8, 127), "fp8": (torch.float8_e4m3fn, 448)}
GPU_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

Tensors = dict[str, torch.Tensor]
Call = Callable[[], object]


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    paged: bool = False
    cache: str = ""
    dtype: torch.dtype = torch.bfloat16

    def __str__(self) -> str:
        kind = "decode" if self.queries == 1 else "prefill"
        words = (kind, f"B={self.batch} S={self.keys}", str(self.dtype).removeprefix("torch."))
        return " ".join(filter(None, (*words, "paged" * self.paged, self.cache)))


CASES = {
    "gpu": [
        Case(1, 2048, 2048),
        Case(1, 8192, 8192),
        *(
            Case(b, 1, keys, paged)
            for b, keys in ((1, 8192), (32, 4096))
            for paged in (False, True)
        ),
        Case(32, 1, 4096, cache="s8"),
        Case(32, 1, 4096, paged=True, cache="fp8"),
    ],
    "cpu": [
        Case(*shape, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
        for shape in ((1, 256, 256), (1, 1024, 1024), (1, 1, 8192), (8, 1, 1024))
    ],
}


def make_inputs(case: Case, options: argparse.Namespace, device: str) -> tuple[Tensors, Tensors]:
    """Our arguments, and the plain query, key and value that they stand for."""
    heads, kv_heads, size = options.heads, options.kv_heads, options.head_size
    random = functools.partial(torch.randn, device=device, dtype=case.dtype)
    plain = {"query": 2 * random(case.batch, heads, case.queries, size)}
    ours = plain | {"dst": torch.full_like(plain["query"], math.nan)}
    cache = {}
    for name in ("key", "value"):
        cache[name] = plain[name] = random(case.batch, kv_heads, case.keys, size)
        if case.cache:
            dtype, largest = CACHE_TYPES[case.cache]
            scales = plain[name].float().abs().amax(-1, keepdim=True) / largest
            codes = (plain[name] / scales).clamp(-largest, largest)
            cache[name] = (codes if dtype.is_floating_point else codes.round()).to(dtype)
            cache[f"{name}_scales"], plain[name] = scales, cache[name].float() * scales
    if case.paged:
        order = torch.randperm(case.batch * case.keys // PAGE, device=device)
        for name, tensor in cache.items():
            raw = tensor.view(torch.uint8).unflatten(2, (-1, PAGE)).transpose(1, 2).flatten(0, 1)
            cache[name] = raw[order.argsort()].contiguous().view(tensor.dtype)
        ours["block_table"] = order.view(case.batch, -1).int()
        ours["kv_lengths"] = torch.full((case.batch,), case.keys, dtype=torch.int32, device=device)
    return ours | cache, plain


def relative_error(result: torch.Tensor, plain: Tensors) -> float:
    """The worst of the last sequence's rows, of which it takes up to 64 for each head."""
    query, key, value = (plain[name][-1].double() for name in ("query", "key", "value"))
    queries, keys = query.shape[1], key.shape[1]
    rows = torch.linspace(0, queries - 1, min(queries, 64), device=query.device).long()
    grouped = query[:, rows].unflatten(0, (len(key), -1))
    scores = grouped @ key[:, None].mT / math.sqrt(query.shape[2])
    is_later = torch.arange(keys, device=query.device) > rows[:, None] + keys - queries
    exact = (scores.masked_fill(is_later, -math.inf).softmax(-1) @ value[:, None]).flatten(0, 1)
    worst = ((result[-1, :, rows] - exact).norm(dim=-1) / exact.norm(dim=-1)).max()
    return float(worst) if result.isfinite().all() else math.nan


def graph_seconds(calls: list[Call]) -> float:
    calls = calls * math.ceil(8 / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return (
        statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / len(calls) / 1e3
    )


def cpu_seconds(calls: list[Call]) -> float:
    times = []
    time.sleep(0.1)  # For the last side's threads to stop spinning.
    for _ in range(9):
        start = time.perf_counter()
        for call in calls:
            call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(calls)


def our_calls(
    engine: dnn.Engine, case: Case, sets: list[Tensors], impl: str | None
) -> tuple[dnn.Descriptor, list[Call]]:
    memories = [{name: dnn.Memory.from_dlpack(engine, t) for name, t in s.items()} for s in sets]
    descs = {name: m.desc for name, m in memories[0].items() if not name.endswith("_scales")}
    per_token = dict.fromkeys(("key", "value") if case.cache else (), dnn.Quant(axes=[0, 1, 2]))
    pd = dnn.AttentionDesc(engine, **descs, attr=dnn.Attr(scales=per_token), causal=True, impl=impl)
    own = dnn.Stream(engine)

    def run(bound: dnn.BoundPrimitive) -> None:
        if sets[0]["dst"].is_cuda:
            bound(dnn.Stream.from_cuda(engine, torch.cuda.current_stream()))
        else:
            bound(own)
            own.wait()

    return pd, [functools.partial(run, pd.create().bind(**each)) for each in memories]


@contextlib.contextmanager
def surviving(label: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"  {label:26} FAILED: {type(error).__name__}: {error!s:.400}", flush=True)


def run_case(engine: dnn.Engine, case: Case, options: argparse.Namespace) -> None:
    device = "cuda" if options.device == "gpu" else "cpu"
    ours, plain = make_inputs(case, options, device)
    nbytes = sum(t.nbytes for name, t in ours.items() if name.startswith(("key", "value")))
    copies = math.ceil(COLD_BYTES[device] / nbytes) if case.queries == 1 else 1
    sets = [ours, *({name: t.clone() for name, t in ours.items()} for _ in range(copies - 1))]
    flops = 2 * ours["query"].numel() * (2 * case.keys - case.queries)
    peer_times: dict[str, float] = {}

    def report(label: str, calls: list[Call], result: torch.Tensor) -> float:
        error = relative_error(result, plain)
        seconds = graph_seconds(calls) if device == "cuda" else cpu_seconds(calls)
        rate = (
            f"{nbytes / seconds / 1e9:7.1f} GB/s   "
            if case.queries == 1
            else f"{flops / seconds / 1e12:7.3g} TFLOP/s"
        )
        verdict = "" if error < 2 * max(torch.finfo(case.dtype).eps, 1e-5) else " WRONG"
        ratios = (f"{peer / seconds:.2f}x {name}" for name, peer in peer_times.items())
        line = f"  {label:26} {seconds * 1e6:10.1f} us {rate}  error {error:.1e}{verdict}"
        print(line, *ratios, sep="  ", flush=True)
        return seconds

    peers = GPU_PEERS if device == "cuda" else {"torch": SDPBackend.FLASH_ATTENTION}
    sdpa = functools.partial(
        scaled_dot_product_attention, is_causal=case.queries > 1, enable_gqa=True
    )
    for name, backend in {} if case.paged or case.cache else peers.items():
        with surviving(name), sdpa_kernel(backend):
            calls: list[Call] = [
                functools.partial(sdpa, s["query"], s["key"], s["value"]) for s in sets
            ]
            peer_times[name] = report(name, calls, sdpa(**plain))

    impls: list[str | None] = [None]
    for impl in impls:
        with surviving(impl or "dnnpy"):
            pd, calls = our_calls(engine, case, sets, impl)
            if options.every_kernel and impl is None:
                impls += (n for n in pd.impls[1:-1] if ("decode" in n) == (case.queries == 1))
            ours["dst"].fill_(math.nan)
            calls[0]()
            report(pd.create().impl, calls, ours["dst"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("device", choices=CASES)
    parser.add_argument("--match", default="")
    parser.add_argument("--every-kernel", action="store_true")
    for name, default in (("--heads", 32), ("--kv-heads", 8), ("--head-size", 128)):
        parser.add_argument(name, type=int, default=default)
    options = parser.parse_args()
    engine = dnn.Engine(options.device, runtime="cuda" if options.device == "gpu" else "opencl")
    print(engine, f"torch {torch.__version__}", flush=True)
    torch.manual_seed(0)
    for case in CASES[options.device]:
        if re.search(options.match, str(case)):
            print(case, flush=True)
            with surviving("inputs"):
                run_case(engine, case, options)


if __name__ == "__main__":
    main()
