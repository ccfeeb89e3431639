"""Fits the tables by which the NVIDIA gemms choose their tiles to the GPU at hand.

    python benchmarks/fit_costs.py decode wgmma_packed wgmma_dense mma_packed mma_dense

It prints each fitted entry beside the present one, and changes nothing. The tables are in
dnnpy/gpu/nvidia/gemm/tiles.py and decode_tiles.py; after changing one, run gpu_gemm.py.
"""

import argparse
import functools
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import attrs
import numpy as np
from _gpu_cases import Dense, Int4Layer
from _timing import copies_for, time_opencl
from scipy.optimize import least_squares, nnls

import dnnpy as dnn
from dnnpy._core.frozen_map import FrozenMap
from dnnpy._runtime.engine import backend_of
from dnnpy.gpu.nvidia.gemm import decode_tiles, tiles
from dnnpy.primitives.base.descriptor import lowerings_of, with_facts

TILED = ("wgmma_packed", "wgmma_dense", "mma_packed", "mma_dense")
DECODE_LAYERS = ((4096, 1024), (4096, 4096), (14336, 4096), (4096, 14336))
DECODE_TOKENS = (1, 8, 16, 24, 32)
DECODE_TILES = 4
DEPTHS = (1024, 4096)


@functools.cache
def stream():
    return dnn.Stream(dnn.Engine("gpu", runtime="opencl"))


def describe(table, m, k, n):
    impl = "mma_decode" if table == "decode" else table.partition("_")[0]
    if table.endswith("dense"):
        return Dense.descriptor(stream().engine, (m, k, n), "bf16", transposed=True, impl=impl)
    return Int4Layer.descriptor(stream().engine, m, k, n, impl=impl)


def candidates(pd):
    lowering = lowerings_of(pd)[0]
    return lowering.selection.ranked[0].candidates(lowering.folded, lowering.policy.facts)


def create(case):
    """A primitive for the case's problem, made to use its tile."""
    *problem, tile = case
    pd = describe(*problem)
    lowering = lowerings_of(pd)[0]
    key = lowering.selection.ranked[0].tuning_key(lowering.folded)
    facts = attrs.evolve(lowering.policy.facts, tuning=FrozenMap({key: tuple(tile)}))
    return dnn.Primitive(with_facts(pd, facts))


def compile_ahead(case):
    create(case)


@functools.lru_cache(maxsize=256)
def memory(desc, copy):
    """Its bytes are normal numbers in every floating type."""
    raw = np.random.default_rng(0).integers(0, 256, 2**16, np.uint8) & 0x83 | 0x38
    return dnn.Memory.from_numpy(stream().engine, np.resize(raw, desc.nbytes)).view(desc)


def measure(cases, is_cold):
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(compile_ahead, cases))
    times = []
    for primitive in map(create, cases):
        args = primitive.descriptor.args
        copies = range(copies_for(args["weights"].nbytes) if is_cold else 1)
        calls = [
            primitive.bind(**{n: memory(d, (n, copy * ("weights" in n))) for n, d in args.items()})
            for copy in copies
        ]
        times.append(time_opencl(stream(), calls, repeats=3))
    return np.array(times)


def fit_decode():
    problems = [("decode", m, k, n) for k, n in DECODE_LAYERS for m in DECODE_TOKENS]
    cases = [(*p, tile) for p in problems for tile in candidates(describe(*p))[:DECODE_TILES]]
    times, present = measure(cases, is_cold=True), decode_tiles.COSTS
    gemms = [(lowerings_of(describe(*p))[0].folded, tile) for *p, tile in cases]
    facts = backend_of(stream().engine).facts

    def costs(numbers):
        rest = iter(np.round(numbers, 12).tolist())
        return decode_tiles.Costs(
            *(tuple(next(rest) for _ in c) if isinstance(c, tuple) else next(rest) for c in present)
        )

    def errors(numbers):
        """The last number is a launch's time, which is the same for every tile."""
        estimates = [decode_tiles.estimate(p, facts, tile, costs(numbers)) for p, tile in gemms]
        return (np.array(estimates) + numbers[-1]) / times - 1

    start = np.hstack([*present, 2]) + 1e-3
    best = least_squares(errors, start, bounds=(0, np.inf)).x
    launch = least_squares(lambda x: errors(np.hstack([*present, x])), [2]).x
    print(f"present: {present}\nfitted:  {costs(best.round(3))}")
    for name, numbers in (("present", np.hstack([*present, launch])), ("fitted", best)):
        print(f"{name}: off by {np.abs(errors(numbers)).mean():.1%} over {len(cases)} cases")


def fit_tiled(table):
    """The operands stay in L2, so that the time is a sum of the table's entries."""
    units = backend_of(stream().engine).facts.compute_units
    across = next(count for count in range(12, 0, -1) if units % count == 0)
    shapes, cases = getattr(tiles, table.upper()), []
    for shape, k, waves in itertools.product(shapes, DEPTHS, (0.25, 1, 2)):
        problem = (
            table,
            shape.m * max(1, int(waves * shape.resident * units / across)),
            k,
            shape.n * across,
        )
        own = [tile for tile in candidates(describe(*problem)) if tile[:3] == shape[:3]]
        cases.append((*problem, max(own, key=lambda tile: tile.max_splits)))
    times = measure(cases, is_cold=False).reshape(len(shapes), -1)

    def counts(case):
        _, m, k, n, tile = case
        resident = units * next(shape.resident for shape in shapes if shape[:3] == tile[:3])
        schedule = tile.schedule(1, m, n, 2 * k, resident)
        waves, is_split = -(-schedule.whole_tiles // resident), schedule.split_tiles > 0
        return (waves + is_split / schedule.splits) * 2 * k / 1024, waves + is_split, is_split, 1

    print("| m, n, k_bytes | per_kilobyte, finish, join: present | fitted |\n|---|---|---|")
    rows = np.array([*map(counts, cases)], float).reshape(*times.shape, -1)
    for shape, matrix, measured in zip(shapes, rows, times, strict=True):
        fitted = nnls(matrix / measured[:, None], np.ones(len(measured)))[0][:3]
        cells = (", ".join(f"{cost:.2f}" for cost in costs) for costs in (shape[3:6], fitted))
        print(f"| {shape[:3]} | {' | '.join(cells)} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tables", nargs="+", choices=("decode", *TILED))
    for table in parser.parse_args().tables:
        print(f"\n{table} on {stream().engine.device.name}", flush=True)
        fit_decode() if table == "decode" else fit_tiled(table)


if __name__ == "__main__":
    main()
