"""Ways to call `dnnpy bench` and read what it says."""

import shlex
from typing import NamedTuple

from dnnpy.bench import drivers, main, script


class Report(NamedTuple):
    status: int
    lines: list[str]
    errors: str

    @property
    def counts(self):
        """The closing line's counts, without those that are 0."""
        pairs = (field.split(":") for field in self.lines[-1].split())
        return {name: int(count) for name, count in pairs if count != "0"}


def bench(capsys, command):
    capsys.readouterr()
    status = main(shlex.split(command))
    out, errors = capsys.readouterr()
    return Report(status, out.splitlines(), errors)


def cases(command):
    return list(script.parse(shlex.split(command)).select()[0])


def listed(command):
    return [" ".join(case.words()) for case in cases(command)]


def problem(command):
    (case,) = cases(command)
    return drivers.problem_of(case)
