"""The host time of a call, beside the runtime's bare launch of the same kernel.

python benchmarks/host_time.py
DNNPY_RUNTIME=cuda python benchmarks/host_time.py
"""

import itertools
import statistics
import time

import numpy as np
import pyopencl as cl

import dnnpy as dnn

CALLS, ROUNDS = 100, 41
K = N = 256


def dense_layer(engine, rows):
    shapes = ((rows, K), (K, N), (rows, N))
    return dnn.MatmulDesc(engine, *(dnn.MemoryDesc(dims, "f16") for dims in shapes))


def int4_layer(engine, rows):
    attr = dnn.Attr(
        scales={"weights": dnn.Quant(0b11, (128, 1), "f16")},
        zero_points={"weights": dnn.Quant(0b11, (128, 1), "u4")},
        post_ops=[dnn.post_ops.Eltwise("swish", alpha=1.0)],
    )
    return dnn.MatmulDesc(
        engine,
        src=dnn.MemoryDesc((rows, K), "f16"),
        weights=dnn.MemoryDesc((K, N), "u4", "any"),
        dst=dnn.MemoryDesc((rows, N), "f16"),
        bias=dnn.MemoryDesc((1, N), "f16"),
        attr=attr,
    )


def microseconds(stream, call):
    """A CPU device would run the kernels on the cores being timed, so its queue is held up."""
    gate = None
    if stream.engine.kind == "cpu":
        gate = cl.UserEvent(stream.engine.context)
        cl.enqueue_barrier(stream.queue, wait_for=[gate])
    start = time.perf_counter()
    for _ in itertools.repeat(None, CALLS):
        call()
    seconds = time.perf_counter() - start
    if gate:
        gate.set_status(cl.command_execution_status.COMPLETE)
    stream.wait()
    return seconds / CALLS * 1e6


def bare_launches(stream, kernels):
    """Through pyopencl or cuda-bindings, with the arguments that `execute` last set."""
    if stream.engine.runtime == "cuda":
        from cuda.bindings.driver import cuLaunchKernelEx as launch

        arguments = [kernel.arguments for kernel in kernels]
    else:
        launch = cl.enqueue_nd_range_kernel
        arguments = [(stream.queue, k.kernels.shared, k.global_size, k.local_size) for k in kernels]

    def bare():
        for each in arguments:
            launch(*each)

    return bare


def measure(stream, describe, rows):
    engine = stream.engine
    pd = describe(engine, rows)
    descs = {**pd.args, "src": dnn.MemoryDesc((1, K), "f16"), "dst": dnn.MemoryDesc((1, N), "f16")}
    args, other_args = (
        {n: dnn.Memory.from_numpy(engine, np.ones(d.dims), d) for n, d in descs.items()}
        for _ in range(2)
    )
    # Layers of one shape share a primitive, so a driver sees new arguments in every `execute`.
    layers = itertools.cycle([args, other_args])
    primitive = pd.create()
    bound = primitive.bind(**args)
    bound(stream).wait()
    call, slots, _, _ = bound._calls[0]
    launches = call.launches(slots, stream._queue.workspace(0, 0))
    primitive.execute(stream, **args)
    bare = bare_launches(stream, [kernel for kernel, _, _ in launches])
    calls = [
        bare,
        lambda: bound(stream),
        lambda: primitive.execute(stream, **next(layers)),
        lambda: primitive.bind(**args)(stream),
        lambda: describe(engine, rows).create(),
    ]
    rounds = [[microseconds(stream, call) for call in calls] for _ in range(ROUNDS)]
    return len(launches), *map(statistics.median, zip(*rounds, strict=True))


def main():
    stream = dnn.Stream(dnn.Engine())
    if stream.engine.runtime == "cuda":  # As it is in any thread where a framework has run.
        from cuda.bindings import driver

        driver.cuCtxSetCurrent(driver.cuStreamGetCtx(stream.cuda_stream)[1])
    print(f"{stream.engine}: µs per call\n")
    print("| layer | launches | bare | bound | execute | bind, first call | descriptor, create |")
    print("|---|---|---|---|---|---|---|")
    for name, describe, rows in (
        ("f16, 3 arguments", dense_layer, 1),
        ("int4, 6 arguments", int4_layer, 1),
        ("int4, RUNTIME M", int4_layer, dnn.RUNTIME),
    ):
        launches, bare, bound, execute, bind, create = measure(stream, describe, rows)
        print(
            f"| {name} | {launches} | {bare:.1f} | {bound:.1f} | {execute:.1f} "
            f"| {bind:.0f} | {create:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
