"""The tables and the plot of gpu_gemm.py's results."""

import itertools
import math


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _layers(results):
    groups = itertools.groupby(results["int4"], lambda row: f"{row['k']} x {row['n']}")
    return {name: list(rows) for name, rows in groups}


def _by_tokens(layers, key, cell):
    """One row for each M that has the figure `key`, and one column for each layer."""
    rows = zip(*([row for row in rows if key in row] for rows in layers.values()), strict=True)
    return _table(["M", *layers], [[str(row[0]["m"]), *map(cell, row)] for row in rows])


def _speed_up(key):
    return lambda row: f"{row['time']:.1f} µs, {row[key] / row['time']:.2f}x"


def _rate(row, key):
    return 2 * math.prod(row["dims"]) / row[key] / 1e6


def tables(results):
    layers, dense = _layers(results), results["dense"]
    parts = [f"{results['device']}, torch {results['torch']}."]
    parts.append(f"A plain read of 1 GiB: {results['read_rate'] / 1e12:.2f} TB/s.")
    if rates := [_rate(row, "peer_time") for row in dense if row["peer"] == "cuBLAS"]:
        parts.append(f"The best that cuBLAS reached: {max(rates):.0f} TFLOP/s.")
    if layers:
        parts += [
            "u4: time, and speed against cuBLAS bf16",
            _by_tokens(layers, "cublas", _speed_up("cublas")),
            "u4: speed against torch's int4 kernel, and time over that of a plain read",
            _by_tokens(
                layers,
                "torch_int4",
                lambda r: f"{r['torch_int4'] / r['time']:.2f}x, {r['time'] / r['read']:.2f}",
            ),
            "u4: time added by a fused bias, swish and multiply",
            _by_tokens(layers, "fused", lambda r: f"{r['fused'] / r['time'] - 1:+.1%}"),
        ]
    if dense:
        rows = [
            [
                row["name"],
                f"{row['time']:.1f}",
                f"{_rate(row, 'time'):.0f}",
                row["peer"],
                f"{row['peer_time']:.1f}",
                f"{row['peer_time'] / row['time']:.2f}x",
            ]
            for row in dense
        ]
        parts.append(_table(["problem", "µs", "TOP/s", "peer", "its µs", "speed"], rows))
    return "\n\n".join(parts) + "\n"


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="gray", linewidth=1)
    for name, rows in _layers(results).items():
        speed_ups = [row["cublas"] / row["time"] for row in rows]
        axes.plot([row["m"] for row in rows], speed_ups, marker="o", markersize=4, label=name)
    tokens = sorted({row["m"] for row in results["int4"]})
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, map(str, tokens))
    axes.set(xlabel="M (tokens)", ylabel="speed-up over cuBLAS bf16", ylim=(0, None))
    axes.set_title(f"4-bit layers on {results['device']}")
    axes.grid(alpha=0.25)
    axes.legend(title="K x N")
    figure.savefig(path, metadata={"Date": None})
