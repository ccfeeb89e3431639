"""The `dnnpy` command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from ._core.errors import Error
from ._core.version import __version__
from ._runtime.opencl.devices import facts_of, find_device, selectors

_COMMANDS = {
    "devices": "list the OpenCL devices, best first",
    "doctor": "check every kernel on every device, and print a report for a bug",
    "bench": "check or time problems written in benchdnn's grammar",
    "tune": "find the fastest tiles for such problems on this device, and keep them",
}
_MODULES = {
    "doctor": "dnnpy.primitives.doctor.report",
    "bench": "dnnpy.bench",
    "tune": "dnnpy.bench.tune",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dnnpy",
        epilog="\n".join(f"{name:8} {text}" for name, text in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dnnpy {__version__}")
    parser.add_argument("command", choices=_COMMANDS)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see COMMAND --help")
    options = parser.parse_args(argv)
    try:
        if options.command == "devices":
            return _list_devices(options.arguments)
        return int(importlib.import_module(_MODULES[options.command]).main(options.arguments))
    except Error as error:
        print(f"dnnpy: {error}", file=sys.stderr)
        return 2


def _list_devices(argv: Sequence[str]) -> int:
    argparse.ArgumentParser("dnnpy devices", description=_COMMANDS["devices"]).parse_args(argv)
    find_device("")  # With none, this says how to get one.
    for selector, device in selectors().items():
        facts = facts_of(device)
        print(
            f"{selector:8} {facts.name} ({facts.platform}, driver {facts.driver}): "
            f"{facts.compute_units} compute units, {device.global_mem_size / 2**30:.1f} GiB"
        )
    return 0


if __name__ == "__main__":
    sys.exit(main())
