"""The `bench` command: progress, reproducers and the closing counts."""

import collections
import shlex
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import BrokenExecutor

from .. import Error
from . import jobs
from .runner import Runner
from .script import Case, Script, parse

_STATUSES = ("passed", "skipped", "unimplemented", "failed")
_REPEATED_FAULTS = 20
_HELP = """\
usage: dnnpy bench --DRIVER [OPTION | PROBLEM | --batch=FILE]...

Checks or times problems written in the grammar of oneDNN's benchdnn. Options hold for the problems
after them, and a comma lists alternatives. FILE holds more of the same, or is a verbose log.

  dnnpy bench --matmul --dt=f32,f16:u4:f16 --attr-post-ops=,relu 4x256:256x64

drivers  --matmul  MxK:KxN          --dt --stag --wtag --dtag --strides --bia-dt --bia_mask
                                    --runtime_dims_masks --grouped=DIM:COUNT:SIZE+SIZE...
         --ip      mbNicNihNiwNocN  --dir --dt --stag --wtag --dtag --bia-dt --mb
         --reorder DIMS             --sdt --ddt --stag --dtag --strides --runtime-dim-mask
         --concat  DIMS:DIMS...     --sdt --ddt --stag --dtag --axis
         --binary  DIMS:DIMS        --alg --sdt --ddt --stag --dtag --inplace
         --eltwise DIMS             --alg --alpha --beta --dir --dt --tag --inplace
         --sdpa    Q:K:V            --dt --qtag --ktag --vtag --dtag --mask --mdt --scale
         --conv    gNmbNicNocNihNkhNshNphN, and --deconv: as --ip, and --alg --strides
         --pool    mbNicNihNkhNshN  --alg --dir --dt --tag --mb
         --resampling mbNicNihNohN  --alg --dir --sdt --ddt --tag --mb
         --reduction DIMS:DIMS      --alg --p --eps --sdt --ddt --stag --dtag
         --lnorm   DIMS             --flags --dir --dt --tag --stat_tag --ss_dt --inplace
         --gnorm   gNmbNicNihN      --flags --dir --dt --tag --mb --inplace
         --softmax DIMS             --alg --axis --dir --sdt --ddt --stag --dtag --mb --inplace
all      --attr-scales --attr-zero-points --attr-precomputed-reductions --attr-post-ops
         --attr-fpmath --attr-acc-mode --attr-rounding-mode --attr-deterministic --attr-dropout
         --attr-scratchpad --match=REGEX --impl=NAMES --skip-impl=NAMES --reset
run      --mode=C|P|CP|F      check (the default), time, both, or time briefly
         --mode=B|R|I|L       run twice and compare the bits, only run, only create, or list
         --engine=DEVICE      cpu, gpu:1, pocl...
         --max-ops=N          leave out cases of more multiply-adds (or elements)
         --sample=N --seed=S  run N cases picked at random; the seed also sets the data
         --start=N            pass over the first N cases
         --jobs=N             share the cases among N processes; not for timing
         --max-ms-per-prb=MS  time spent timing each case (500), or --fix-times-per-prb=N

The exit status is 1 if a case failed or is unimplemented, and 2 for bad input."""


def main(argv: Sequence[str] | None = None) -> int:
    """Runs `dnnpy bench` with these arguments, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if {"-h", "--help"} & set(argv):
        print(_HELP)
        return 0
    try:
        script = parse(argv)
        for note in script.notes:
            print(f"dnnpy bench: {note}", file=sys.stderr)
        cases, total, left_out = script.select()
        if script["--mode"] != "l":
            return _run(script, cases, total, left_out)
        for case in cases:
            print(f"# {case.problem} ({case.skip})" if case.skip else " ".join(case.words()))
        return 0
    except Error as error:
        print(f"dnnpy bench: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader, such as head, has seen enough
        return 141


def _reproducer(script: Script, case: Case) -> str:
    settings = {name: script.settings[name].text for name in ("--mode", "--engine", "--seed")}
    given = [f"{name}={text}" for name, text in settings.items() if text]
    return shlex.join(["python", "-m", "dnnpy", "bench", *given, *case.words()])


def _run(script: Script, cases: Iterable[Case], total: int, left_out: int) -> int:
    runner = Runner(script)
    print(f"device: {runner.engine.device.name.strip()}")
    counts: collections.Counter[str] = collections.Counter()
    skips: collections.Counter[str] = collections.Counter()
    faults: list[str] = []
    unfiltered, status = 0, 0
    alone = script["--jobs"] == 1
    outcomes = ((c, runner.run(c)) for c in cases) if alone else jobs.outcomes(script, cases)
    try:
        for number, (case, outcome) in enumerate(outcomes, script["--start"] + 1):
            counts[outcome.status] += 1
            unfiltered += outcome.unfiltered
            head = f"{number}/{total} {outcome.status.upper()} ({' '.join(outcome.detail.split())})"
            if outcome.status in ("failed", "unimplemented"):
                faults.append(f"{head} {_reproducer(script, case)}")
                print(faults[-1], flush=True)
                continue
            if outcome.status == "skipped":
                skips[outcome.detail] += 1
            name = case.problem if case.skip else shlex.join(case.words())
            print(*filter(None, (head, outcome.timing, name)), flush=True)
    except KeyboardInterrupt:
        status = 130
        print(f"interrupted; to go on, add --start={script['--start'] + counts.total()}")
    except BrokenExecutor:
        status, done = 1, script["--start"] + counts.total()
        print(f"a process died; to find the case, add --jobs=1 --start={done}")
    if faults and total > _REPEATED_FAULTS:
        print("to look into:", *faults[:_REPEATED_FAULTS], sep="\n")
    if left_out:
        print(f"left out by --max-ops: {left_out}")
    if unfiltered:
        print(f"run despite --skip-impl, which leaves them no kernel: {unfiltered}")
    for reason, count in skips.most_common():
        print(f"skipped {count}: {reason}")
    print(f"tests:{counts.total()}", *(f"{name}:{counts[name]}" for name in _STATUSES))
    return status or int(bool(faults))
