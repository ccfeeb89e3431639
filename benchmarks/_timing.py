"""Times short kernels, ours and PyTorch's, and measures a card's memory ceilings.

A host cannot enqueue as fast as short kernels run, and profiling events add time. So OpenCL's
launches queue up behind a kernel that spins, and the clock runs from its end to theirs. CUDA's,
ours and PyTorch's, are timed by graph replay. Both take a list of calls on distinct buffers, so
that the cache stays cold. All times are in microseconds.
"""

import functools
import itertools
import statistics
import time

import numpy as np
import pyopencl as cl

import dnnpy as dnn
from dnnpy._runtime.engine import backend_of
from dnnpy._runtime.memory import placement_of
from dnnpy._runtime.programs import ProgramText
from dnnpy._runtime.stream import queue_of

COLD_BYTES = 400 * 2**20
_SPIN = """
kernel void spin(global uint* out, uint turns) {
    uint x = out[0];
    for (uint i = 0; i < turns; i++) x = x * x + i;
    out[0] = x;
}
"""
_READ = """
typedef struct { long count; } Values;
kernel void read_all(global const uint4* restrict data, global uint* out, Values values) {
    uint4 sum = 0;
    const uint first = get_group_id(0) * 1024 + get_local_id(0);
    for (uint i = 0; i < 4; i++)
        if (first + i * 256 < (uint)values.count) sum += data[first + i * 256];
    if (sum.x + sum.y + sum.z + sum.w == 0x9e3779b9u) out[0] = 1;
}
"""


def copies_for(nbytes):
    """How many distinct buffers of this size keep the cache cold."""
    return min(64, max(2, -(-COLD_BYTES // nbytes)))


@functools.cache
def _spinner(context):
    program = cl.Program(context, _SPIN).build()
    return cl.Kernel(program, "spin"), cl.Buffer(context, cl.mem_flags.READ_WRITE, 4)


def _launch_count(calls, estimate, total=10_000):
    return max(len(calls), min(200, int(total / estimate)), 4)


def time_opencl(stream, calls, repeats=5):
    """The median device time of one call. Each of `calls` takes the stream."""
    spin, word = _spinner(stream.engine.context)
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


def in_turns(timers, rounds=5):
    """The median of each. They take turns, so that a change of clock rate meets them all."""
    samples = ([timer() for timer in timers] for _ in range(rounds))
    return [statistics.median(own) for own in zip(*samples, strict=True)]


def torch_timer(calls):
    """A function that measures the device time of one call. `calls` take no argument."""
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

    def timer(kept_alive=calls):
        torch.cuda._sleep(5_000_000)  # The same rest for the card as our spinning kernel gives.
        return elapsed(graph.replay) / count

    return timer


def call_timer(stream, calls):
    """The same for ours, under either runtime. Each of `calls` takes a stream."""
    if stream.engine.runtime == "opencl":
        return functools.partial(time_opencl, stream, calls, 1)
    import torch

    def run(call):
        call(dnn.Stream.from_cuda(stream.engine, torch.cuda.current_stream()))

    stream.wait()
    return torch_timer([functools.partial(run, call) for call in calls])


def time_torch(calls, repeats=5):
    return in_turns([torch_timer(calls)], repeats)[0]


def time_calls(stream, calls, repeats=5):
    return in_turns([call_timer(stream, calls)], repeats)[0]


def clone(stream, memory):
    raw = dnn.MemoryDesc((memory.desc.nbytes,), "u8")
    return dnn.reorder(stream, memory.view(raw), raw).view(memory.desc)


def time_plain_read(stream, nbytes):
    """The time of a kernel that only reads `nbytes`, launched as a bound primitive is."""
    backend = backend_of(stream.engine)
    data = np.random.default_rng(0).integers(0, 2**63, -(-nbytes // 8)).view(np.uint8)
    first = dnn.Memory.from_numpy(stream.engine, data)
    function = backend.programs.get(ProgramText(_READ)).function("read_all")
    kernel = function.with_grid((-(-nbytes // 16384) * 256,), (256,), 2, 1)

    def reader(memory):
        handles = [placement_of(each).buffer.handle for each in (memory, first)]
        launches = [(kernel, handles, np.int64(nbytes // 16).tobytes())]
        prepared = functools.cache(lambda queue: queue.prepare(launches, None, False))
        return lambda stream, kept_alive=memory: prepared(queue_of(stream, backend))()

    return time_calls(stream, [reader(clone(stream, first)) for _ in range(copies_for(nbytes))])
