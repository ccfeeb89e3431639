"""The time to build all programs of examples/llama.py at Llama-3-8B's shapes, with empty caches.

    python benchmarks/cold_build.py [--runtime cuda]

The layers take any M, so each builds a program for every range of rows. It needs a GPU.
"""

import argparse
import functools
import os
import tempfile
import time

from decode_step import LLAMA_3_8B, RandomLlama

import dnnpy as dnn


class TimedLlama(RandomLlama):
    seconds = 0

    def call(self, descriptor, **fixed):
        start = time.perf_counter()
        primitive = descriptor.create()
        self.seconds += time.perf_counter() - start
        return functools.partial(primitive.execute, self.stream, **fixed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runtime", choices=("opencl", "cuda"), default="cuda")
    runtime = parser.parse_args().runtime
    LLAMA_3_8B["num_hidden_layers"] = 1  # The others would share its programs.
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DNNPY_CACHE_DIR=folder, CUDA_CACHE_PATH=folder)
        engine, start = dnn.Engine("gpu", runtime=runtime), time.perf_counter()
        model = TimedLlama(dnn.Stream(engine), 2048, 1)
        print(
            f"{engine}, {os.cpu_count()} cores: {engine.programs_compiled} programs in "
            f"{model.seconds:.1f} s; {time.perf_counter() - start:.1f} s with checks and weights"
        )


if __name__ == "__main__":
    main()
