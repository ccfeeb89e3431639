"""The `tune` command."""

from collections.abc import Sequence

import dnnpy as dnn

from . import library
from .drivers import problem_of
from .problem import Skip
from .script import parse

_HELP = """\
usage: dnnpy tune [--matmul | --ip] [OPTION | PROBLEM | --batch=FILE]...

Times each problem's kernels and tiles, and keeps the fastest in this device's tuning file, which
later descriptors use. Problems are written as for `dnnpy bench`, and FILE may be a verbose log of
your program. A problem with a runtime M is tuned for every range of M.

  dnnpy tune --matmul --dt=f16 --wtag=any 128x4096:4096x4096"""


def main(argv: Sequence[str]) -> int:
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    script = parse(argv)
    engine = dnn.Engine(script["--engine"] or None)
    cases = {" ".join(case.words()): case for case in script.select()[0]}
    tuned = 0
    for words, case in cases.items():
        try:
            if case.driver not in ("matmul", "ip"):
                raise Skip(case.skip or "only matmul and ip have tiles")
            if case.driver == "matmul" and case["--grouped"]:
                raise Skip("the tuner has no offsets for a grouped matmul")
            descriptor = library.describe(
                engine, problem_of(case), next(iter(case["--impl"]), None)
            )
            if not (results := dnn.tune(descriptor)):
                raise Skip(f"{descriptor.impl} has no tiles to choose from")
        except (Skip, dnn.Unimplemented) as reason:
            print(f"skipped ({reason}) {words}", flush=True)
            continue
        tuned += len(results)
        for result in results:
            print(
                f"{result.problem}: {result.tile or 'no tiles'}, {result.time * 1e6:.1f} us "
                f"(built in: {result.built_in_time * 1e6:.1f} us)",
                flush=True,
            )
    print(f"tuned:{tuned} file:{engine.tuning_file}")
    return 0
