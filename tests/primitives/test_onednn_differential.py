"""dnnpy beside the real oneDNN, on random problems with the same data.

Set DNNPY_ONEDNN to the path of libdnnl, and DNNPY_ONEDNN_CASES for more or fewer problems.
Both libraries must lie within the reference's bounds, which for most problems are a single value.
Where oneDNN does not, the disagreement must vanish once a known cause is taken away.
"""

import collections
import ctypes
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

import attrs
import numpy as np
import onednn_binding
import pytest
from random_cases import Cases

from dnnpy.bench import drivers, fill, layouts, library, reference, runner, script
from dnnpy.bench.formats import stored
from dnnpy.bench.problem import PRODUCTS, Skip

LIBRARY = os.environ.get("DNNPY_ONEDNN")
CASES = int(os.environ.get("DNNPY_ONEDNN_CASES", "540"))
SHARES = {"matmul": 4, "ip": 1, "reorder": 1, "concat": 1, "binary": 1, "eltwise": 1}
pytestmark = pytest.mark.skipif(not LIBRARY, reason="DNNPY_ONEDNN does not name libdnnl")


class Peer:
    """oneDNN in a process of its own: it must load before numpy, and some problems crash it."""

    def __init__(self):
        self.pool = None

    def run(self, problem, data):
        spawn = multiprocessing.get_context("spawn")
        self.pool = self.pool or ProcessPoolExecutor(1, spawn, ctypes.CDLL, (LIBRARY,))
        try:
            return self.pool.submit(onednn_binding.run, LIBRARY, problem, data).result()
        except BrokenProcessPool:
            self.pool = None
            raise

    def close(self):
        if self.pool:
            self.pool.shutdown()

    def agrees(self, problem, data, mend=lambda problem, data, got: got):
        """Its outputs, if they lie within the reference's bounds."""
        try:
            got = mend(problem, data, self.run(problem, data))
        except BrokenProcessPool:
            return None
        return None if reference.mismatches(problem, data, got) else got


@pytest.fixture(scope="module")
def peer():
    peer = Peer()
    yield peer
    peer.close()


# Each cause takes itself out of a problem's inputs, or gives None if it is not there.


def int8_pairs_saturate(problem, data):
    """Without VNNI, the CPU kernels add pairs of 8-bit products in 16 bits."""
    if problem.kind in PRODUCTS and "weights" in data and data["weights"].dtype == np.int8:
        return problem, data | {"weights": data["weights"] // 4 * 2}


def _single_valued(problem, data, names):
    tensors = {n: attrs.evolve(problem.tensors[n], dims=(1,) * data[n].ndim) for n in names}
    values = {n: data[n].ravel()[:1].reshape(tensors[n].dims) for n in names}
    return attrs.evolve(problem, tensors=problem.tensors | tensors), data | values


def a_mask_is_accepted_but_ignored(problem, data):
    """This happens to matmul's dst scales and to a reorder's zero points."""
    kind = "zero_points" if problem.kind == "reorder" else "scales"
    quants = getattr(problem, kind)
    args = [arg for arg, q in quants.items() if q.mask and (arg == "dst" or kind != "scales")]
    if args:
        common = {arg: attrs.evolve(quants[arg], mask=0, groups=()) for arg in args}
        problem = attrs.evolve(problem, **{kind: quants | common})
        return _single_valued(problem, data, [f"{arg}_{kind}" for arg in args])


def prelu_misreads_other_masks_than_per_channel(problem, data):
    ops = list(problem.post_ops)
    odd = [i for i, op in enumerate(ops) if op.kind == "prelu" and op.operand.mask not in (0, 2)]
    for index in odd:
        ops[index] = attrs.evolve(ops[index], operand=attrs.evolve(ops[index].operand, mask=0))
    if odd:
        problem = attrs.evolve(problem, post_ops=tuple(ops))
        return _single_valued(problem, data, [f"post_op_{index}" for index in odd])


def decompression_crashes_on_s32_zero_points(problem, data):
    name, quant = "weights_zero_points", problem.zero_points.get("weights")
    if quant and quant.dtype == "s32" and data["src"].dtype == np.float32:
        dtype = "u8" if problem.tensors["weights"].dtype[0] == "u" else "s8"
        problem = attrs.evolve(
            problem,
            zero_points=problem.zero_points | {"weights": attrs.evolve(quant, dtype=dtype)},
            tensors=problem.tensors | {name: attrs.evolve(problem.tensors[name], dtype=dtype)},
        )
        return problem, data | {name: stored(data[name], dtype)}


def binary_mistakes_a_layout_whose_first_axis_is_not_outermost(problem, data):
    if problem.kind == "binary" and problem.tensors["src_0"].tag[0] not in "aA":
        plain = {name: attrs.evolve(tensor, tag="any") for name, tensor in problem.tensors.items()}
        return attrs.evolve(problem, tensors=plain), data


def a_condition_cannot_broadcast(problem, data):
    """A select post-op reads its condition as if it had dst's dims."""
    dims = problem.tensors[problem.result].dims
    if small := [name for name in data if name.endswith("_cond") and data[name].shape != dims]:
        tensors = problem.tensors | {n: attrs.evolve(problem.tensors[n], dims=dims) for n in small}
        spread = {name: np.broadcast_to(data[name], dims).copy() for name in small}
        return attrs.evolve(problem, tensors=tensors), data | spread


def a_condition_must_be_0_or_1(problem, data):
    """The select post-op takes a negative condition as false."""
    if conditions := [name for name in data if name.endswith("_cond")]:
        return problem, data | {name: (data[name] != 0).astype(np.int8) for name in conditions}


CAUSES = (
    int8_pairs_saturate,
    a_mask_is_accepted_but_ignored,
    prelu_misreads_other_masks_than_per_channel,
    decompression_crashes_on_s32_zero_points,
    binary_mistakes_a_layout_whose_first_axis_is_not_outermost,
    a_condition_cannot_broadcast,
    a_condition_must_be_0_or_1,
)


# Each of these mends oneDNN's result where its conversions are documented to differ.


def s32_saturates_at_the_last_f32(problem, data, got):
    result = got[problem.result]
    if result.dtype == np.int32:
        result[result == 2147483520] = 2147483647
    return got


def nan_is_any_integer(problem, data, got):
    if got[problem.result].dtype.kind in "iu":
        got[problem.result][np.isnan(_unrounded(problem, data))] = 0
    return got


def fp8_is_rounded_through_f16(problem, data, got):
    result = got[problem.result]
    if problem.tensors[problem.result].dtype.startswith("f8"):
        exact = _unrounded(problem, data)
        twice = exact.astype(np.float16).astype(result.dtype)
        got[problem.result] = np.where(result == twice, exact.astype(result.dtype), result)
    return got


def _unrounded(problem, data):
    with np.errstate(all="ignore"):
        value = reference.unconverted(problem, data, {})[problem.result].low
    return np.broadcast_to(value, problem.tensors[problem.result].dims)


CONVERSIONS = (s32_saturates_at_the_last_f32, nan_is_any_integer, fp8_is_rounded_through_f16)


def explanation(peer, problem, data):
    """The fewest known differences without which oneDNN agrees."""
    known = CAUSES + CONVERSIONS
    for chosen in (c for n in (1, 2, 3) for c in itertools.combinations(known, n)):
        state = problem, data
        for cause in (cause for cause in chosen if cause in CAUSES):
            state = state and cause(*state)

        def mend(problem, data, got, chosen=chosen):
            for conversion in (c for c in chosen if c in CONVERSIONS):
                got = conversion(problem, data, got)
            return got

        if state and peer.agrees(*state, mend):
            return " + ".join(difference.__name__ for difference in chosen)


def likeness(ours, theirs):
    pairs = ((ours[name].astype(float), theirs[name].astype(float)) for name in ours)
    return "equal" if all(np.array_equal(*pair, equal_nan=True) for pair in pairs) else "in bounds"


def random_problem(driver, seed):
    (case,), _, _ = script.parse(Cases(seed, modest=True).of(driver)).select()
    problem = drivers.problem_of(case)
    return case, problem, fill.fill(problem, runner.generator(case, 0))


def run_dnnpy(stream, problem, data):
    descriptor = library.describe(stream.engine, problem)
    return library.Arguments(stream, problem, descriptor).outputs_for(descriptor.create(), data)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("driver", SHARES)
def test_results_equal_onednn(driver, peer, stream):
    tally, faults = collections.Counter(), []
    declined, seeds = 0, itertools.count()
    while tally.total() < CASES * SHARES[driver] / sum(SHARES.values()):
        try:
            case, problem, data = random_problem(driver, next(seeds))
            theirs = peer.agrees(problem, data)
        except (Skip, onednn_binding.Declined):
            declined += 1
            assert declined < 3 * CASES + 100, "oneDNN declines nearly everything"
            continue
        ours = run_dnnpy(stream, problem, data)
        verdict = likeness(ours, theirs) if theirs else explanation(peer, problem, data)
        tally[verdict] += 1
        words = " ".join(case.words())
        if not verdict:
            faults.append(f"oneDNN differs for no known reason: {words}")
        if wrong := reference.mismatches(problem, data, ours):
            faults.append(f"dnnpy is wrong: {words}: {wrong}")
    print(f"\n{driver}: {dict(tally)}; {declined} invalid or declined by oneDNN")
    assert not faults, "\n".join(faults)


def essence(problem):
    """What a log line keeps: not the values of parameters, nor a select's condition."""

    def placed(tensor):
        tag = layouts.spell("abx", len(tensor.dims)) if tensor.tag == "any" else tensor.tag
        return tensor.dims, tensor.dtype, layouts.offsets(attrs.evolve(tensor, tag=tag)).tolist()

    ops = [(op.kind, op.alg, op.alpha, op.beta) for op in problem.post_ops]
    tensors = {name: placed(t) for name, t in problem.tensors.items() if not name.endswith("_cond")}
    return problem.kind, problem.alg, problem.alpha, problem.beta, ops, tensors


@pytest.mark.parametrize("driver", SHARES)
def test_onednns_log_names_the_problem_that_it_ran(driver, monkeypatch, capfd, tmp_path):
    monkeypatch.setenv("ONEDNN_VERBOSE", "profile_exec")
    peer, log, compared = Peer(), tmp_path / "log", 0
    for seed in range(100):
        try:
            case, problem, data = random_problem(driver, seed)
            capfd.readouterr()
            peer.run(problem, data)
        except (Skip, onednn_binding.Declined, BrokenProcessPool):
            continue
        if lines := [line for line in capfd.readouterr().out.splitlines() if ",exec," in line]:
            log.write_text(lines[-1])
            (replayed,), _, _ = script.parse([f"--batch={log}"]).select()
            assert essence(drivers.problem_of(replayed)) == essence(problem), (case.words(), lines)
            compared += 1
    peer.close()
    assert compared >= 30
