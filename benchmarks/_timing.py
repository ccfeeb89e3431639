"""Times short kernels, ours and PyTorch's, and measures a card's memory ceilings.

A host cannot enqueue as fast as short kernels run, and profiling events add time. So launches queue
up behind a kernel that spins, and the clock runs from its end to theirs. PyTorch is timed by CUDA
graph replay. Both take a list of calls on distinct buffers, so that the cache stays cold.
All times are in microseconds.
"""

import functools
import itertools
import statistics
import time

import numpy as np
import pyopencl as cl

from dnnpy._runtime.engine import backend_of
from dnnpy._runtime.opencl.program import launch_arguments
from dnnpy._runtime.opencl.queue import launch_failure
from dnnpy._runtime.stream import queue_of

COLD_BYTES = 400 * 2**20
_KERNELS = """
kernel void spin(global uint* out, uint turns) {
    uint x = out[0];
    for (uint i = 0; i < turns; i++) x = x * x + i;
    out[0] = x;
}
kernel void read_all(global const uint4* restrict data, global uint* out, uint count) {
    uint4 sum = 0;
    const uint first = get_group_id(0) * 1024 + get_local_id(0);
    for (uint i = 0; i < 4; i++)
        if (first + i * 256 < count) sum += data[first + i * 256];
    if (sum.x + sum.y + sum.z + sum.w == 0x9e3779b9u) out[0] = 1;
}
"""


def copies_for(nbytes):
    """How many distinct buffers of this size keep the cache cold."""
    return min(64, max(2, -(-COLD_BYTES // nbytes)))


@functools.cache
def _tools(context):
    program = cl.Program(context, _KERNELS).build()
    return program, cl.Kernel(program, "spin"), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)


def _launch_count(calls, estimate, total=10_000):
    return max(len(calls), min(200, int(total / estimate)), 4)


def time_opencl(stream, calls, repeats=5):
    """The median device time of one call. Each of `calls` takes the stream."""
    _, spin, word = _tools(stream.engine.context)
    for call in calls:
        call(stream)
    count = _launch_count(calls, time_host_paced(stream, calls, len(calls)))
    turns, samples = 500_000, []
    while len(samples) < repeats:
        gate = spin(stream.queue, (1,), (1,), word, np.uint32(turns))
        stream.queue.flush()
        for call in itertools.islice(itertools.cycle(calls), count):
            call(stream)
        stream.queue.flush()
        was_held = gate.command_execution_status != cl.command_execution_status.COMPLETE
        gate.wait()
        start = time.perf_counter()
        stream.wait()
        if was_held:
            samples.append((time.perf_counter() - start) / count * 1e6)
        elif (turns := turns * 2) > 2**28:
            raise RuntimeError("the calls block the host, so they cannot be queued ahead")
    return statistics.median(samples)


def time_host_paced(stream, calls, count=200):
    """The time of one call when the host enqueues as it goes."""
    stream.wait()
    start = time.perf_counter()
    for call in itertools.islice(itertools.cycle(calls), count):
        call(stream)
    stream.wait()
    return (time.perf_counter() - start) / count * 1e6


def time_on_host(run):
    """The median time of a call that blocks."""
    samples = []
    time.sleep(0.1)  # For the last side's threads to stop spinning.
    while len(samples) < 3 or sum(samples) < 0.2:
        start = time.perf_counter()
        run()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def time_torch(calls, repeats=5):
    """The median device time of one call. `calls` take no argument."""
    import torch

    def elapsed(work):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000

    for call in calls:
        call()
    count = _launch_count(calls, elapsed(calls[0]))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in itertools.islice(itertools.cycle(calls), count):
            call()
    graph.replay()
    samples = []
    for _ in range(repeats):
        torch.cuda._sleep(5_000_000)  # The same rest for the card as our spinning kernel gives.
        samples.append(elapsed(graph.replay) / count)
    return statistics.median(samples)


def _random_buffers(stream, nbytes, count):
    data = np.random.default_rng(0).integers(0, 2**63, -(-nbytes // 8)).view(np.uint8)
    flags = cl.mem_flags.READ_WRITE
    buffers = [cl.Buffer(stream.engine.context, flags, data.size) for _ in range(count)]
    cl.enqueue_copy(stream.queue, buffers[0], data)
    for buffer in buffers[1:]:
        cl.enqueue_copy(stream.queue, buffer, buffers[0])
    return buffers


def eventless(stream, kernel, global_size, local_size):
    """A call that launches a pyopencl kernel as a bound primitive would: with no event."""
    arguments = launch_arguments(kernel, global_size, local_size)
    launch = queue_of(stream, backend_of(stream.engine)).launch_eventless

    def call(stream, kept_alive=kernel):
        if status := launch(*arguments):
            raise launch_failure(status)

    return call


def time_plain_read(stream, nbytes):
    """The time of a kernel that only reads `nbytes`."""
    program, _, word = _tools(stream.engine.context)
    buffers = _random_buffers(stream, nbytes, copies_for(nbytes))
    size = (-(-nbytes // 16384) * 256,)

    def reader(buffer):
        kernel = cl.Kernel(program, "read_all")
        kernel.set_args(buffer, word, np.uint32(nbytes // 16))
        return eventless(stream, kernel, size, (256,))

    return time_opencl(stream, [reader(buffer) for buffer in buffers])
