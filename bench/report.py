"""Turns runs into tables and a plot.

`python -m bench.report RUN.json ...` rewrites the sections of the docs that have those commands.
"""

import contextlib
import json
import platform
import re
import shlex
import statistics
import sys
from importlib import metadata
from itertools import groupby
from pathlib import Path
from typing import Any

import fusedloss as fl
from bench.contest import OURS, STREAM

Row = Run = dict[str, Any]
PACKAGES = [
    "numpy",
    "scipy",
    "torch",
    "jax",
    "optax",
    "scikit-learn",
    "glum",
    "dask",
    "lightgbm",
    "xgboost-cpu",
    "ngboost",
    "transformers",
    "scoringrules",
]


def new_run() -> Run:
    versions = {}
    for name in PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    cpu = platform.processor()
    with contextlib.suppress(OSError, KeyError):
        facts = dict(
            re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
        )
        cpu = f"{facts['model name']} (family {facts['cpu family']}, model {facts['model']})"
    command = re.sub(
        r" --output \S+| --resume", "", shlex.join(["python", "-m", "bench", *sys.argv[1:]])
    )
    return {"command": command, "cpu": cpu, **fl.info(), "versions": versions, "rows": []}


def best_peer(row: Row) -> tuple[str, float] | None:
    """The fastest peer's name, and its time over ours."""
    peers = {
        name: time
        for name, time in row["times"].items()
        if name != OURS and name not in row["yardsticks"]
    }
    return (name := min(peers, key=peers.get), peers[name] / row["times"][OURS]) if peers else None


def misses(row: Row) -> bool:
    """Whether a case is neither twice as fast as every peer nor within 15% of the stream."""
    peer, times = best_peer(row), row["times"]
    # A shorter pass is mostly the cost of calling it, and is no limit.
    limit = times[STREAM] if times.get(STREAM, 0) > 2e-5 else 0
    return bool(peer) and peer[1] < 2 and times[OURS] > 1.15 * limit


def duration(seconds: float) -> str:
    unit, size = next(
        pair
        for pair in [("s", 1), ("ms", 1e-3), ("µs", 1e-6), ("ns", 1e-9)]
        if seconds >= pair[1] * 0.9995
    )
    return f"{seconds / size:.3g} {unit}"


def cells(row: Row) -> list[str]:
    times, peer = row["times"], best_peer(row)
    others = [
        f"{name} {duration(time)}"
        for name, time in times.items()
        if name not in (OURS, STREAM, peer and peer[0])
    ]
    others += [f"{name} {value}" for name, value in row["notes"].items()]
    others += [f"{name}: {reason}" for name, reason in row["left_out"].items()]
    return [
        duration(times[OURS]),
        f"{peer[0]} {duration(times[peer[0]])}" if peer else "",
        (
            f"**{peer[1]:.2f}x, miss**"
            if misses(row)
            else f"{peer[1]:.1f}x" + ", at the limit" * (peer[1] < 2)
        )
        if peer
        else "",
        duration(times[STREAM]) if STREAM in times else "",
        "; ".join(others),
    ]


def summary(row: Row) -> str:
    return " | ".join(cells(row)) if row["times"] else f"skipped, {row['left_out'][OURS]}"


def table(heads: list[str], rows: list[list[str]]) -> str:
    used = [i for i in range(len(heads)) if any(row[i] for row in rows)]
    lines = [heads, ["---"] * len(heads), *rows]
    return "".join(f"| {' | '.join(line[i] for i in used)} |\n" for line in lines)


def groups(run: Run) -> dict[str, list[Row]]:
    order = list(dict.fromkeys(row["group"] for row in run["rows"]))
    ordered = sorted(run["rows"], key=lambda row: order.index(row["group"]))
    return {name: list(rows) for name, rows in groupby(ordered, lambda row: row["group"])}


def markdown(run: Run) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in run["versions"].items())
    text = (
        f"## `{run['command']}`\n\n{run['cpu']}, {run['isa']}, {run['threads']} "
        f"thread(s). fusedloss {run['version']}, {versions}.\n\n"
    )
    raced = {name: [row for row in rows if best_peer(row)] for name, rows in groups(run).items()}
    streamed = [row for row in run["rows"] if STREAM in row["times"] and best_peer(row)]
    raced["all with a streaming pass"] = streamed
    for title, ending in [("with the gradient", "with gradient"), ("the value alone", ", value")]:
        raced[f"of those, {title}"] = [row for row in streamed if row["case"].endswith(ending)]
    overview = []
    for name, rows in raced.items():
        if ratios := [best_peer(row)[1] for row in rows]:
            overview.append(
                [
                    name,
                    str(len(rows)),
                    f"{statistics.geometric_mean(ratios):.1f}x",
                    f"{min(ratios):.2f}x",
                    str(sum(map(misses, rows))),
                ]
            )
    text += table(["Group", "Cases", "Geometric mean", "Least", "Misses"], overview)
    for name, rows in groups(run).items():
        heads = ["Case", OURS, "Fastest peer", "Speed-up", "Streaming pass", "Also measured"]
        text += f"\n### {name}\n\n" + table(heads, [[row["case"], *cells(row)] for row in rows])
    return text


def plot(run: Run, path: Path) -> None:
    from matplotlib.figure import Figure

    raced = {
        name: found
        for name, rows in groups(run).items()
        if (found := [row for row in rows if best_peer(row)])
    }
    figure = Figure(figsize=(8, 1.5 + 0.36 * len(raced)), layout="constrained")
    axes = figure.subplots()
    for place, rows in enumerate(raced.values()):
        ratios = [best_peer(row)[1] for row in rows]
        heights = [place + (i * 0.618 % 1 - 0.5) * 0.5 for i in range(len(rows))]
        axes.scatter(
            ratios,
            heights,
            14,
            ["#d55e00" if misses(row) else "#0072b2" for row in rows],
            alpha=0.7,
            linewidths=0,
        )
        axes.plot(
            [statistics.geometric_mean(ratios)] * 2, [place - 0.35, place + 0.35], color="black"
        )
    ticks = [0.5, 1, 2, 4, 8, 16, 32, 64]
    axes.set(
        xscale="log",
        xlabel="speed-up over each case's fastest peer (bar: geometric mean; orange: missed "
        "the goal)",
    )
    axes.set_xticks(ticks, [f"{tick}x" for tick in ticks]), axes.minorticks_off()
    axes.set_yticks(range(len(raced)), raced), axes.invert_yaxis(), axes.grid(axis="x", alpha=0.3)
    axes.axvline(1, color="grey")
    axes.set_title(f"{run['cpu']}, {run['isa']}, {run['threads']} thread(s)", fontsize=10)
    figure.savefig(path, dpi=110)


def save(run: Run, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(run, indent=1))


def publish(run: Run, path: Path) -> None:
    path.with_suffix(".md").write_text(markdown(run))
    print(markdown(run).split("\n###")[0])
    plot(run, path.with_suffix(".png"))
    print(f"Wrote {path} and, beside it, the tables and the plot.")


def rewrite_docs(runs: list[Run]) -> None:
    page = Path("docs/results.md")
    head, *sections = re.split(r"\n(?=## )", page.read_text())
    by_title = {text.splitlines()[0]: text for text in [*sections, *map(markdown, runs)]}
    page.write_text("\n".join([head, *by_title.values()]))
    for run in runs:
        if run["command"] == "python -m bench":
            plot(run, Path("docs/speedup.png"))


if __name__ == "__main__":
    rewrite_docs([json.loads(Path(name).read_text()) for name in sys.argv[1:]])
