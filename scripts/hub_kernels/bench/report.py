"""Results as a table and as a plot."""

from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from .files import save_figure
from .results import Results, Row


def print_table(results: Results, old: Results | None = None) -> None:
    before = {row.key: row.us for row in old.rows} if old else {}
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in (
        "kernel",
        "workload",
        "clock",
        "µs",
        "floor µs",
        "best peer",
        "peer µs",
        "speedup",
        "rate",
        "extra MB",
    ):
        table.add_column(title, justify="left" if title in ("kernel", "workload", "clock", "best peer") else "right")
    if old:
        table.add_column("old µs", justify="right")
        table.add_column("change", justify="right")
    for row in results.rows:
        was = before.get(row.key)
        change = [_time(was), f"{row.us / was - 1:+.1%}" if row.us and was else "-"] if old else []
        table.add_row(row.kernel, row.workload, row.clock, *_figures(row), *change, style="red" if row.wrong else None)

    # Never squeezed to the terminal's width, which would cut digits off.
    console = Console(markup=False, emoji=False, highlight=False, width=1000)
    console.print(f"{results.card}; " + ", ".join(f"{name} {at}" for name, at in results.versions.items() if at))
    console.print(table)
    for note in _notes(results, old):
        console.print(note)


def _figures(row: Row) -> list[str]:
    if row.us is None:
        return ["WRONG"] + ["-"] * 6
    peer, peer_us = min(row.peers_us.items(), key=lambda item: item[1], default=("-", None))
    rate = f"{row.flops / row.us / 1e6:,.3g} TFLOP/s" if row.flops else f"{row.bytes / row.us / 1e3:,.1f} GB/s"
    extra = "-" if row.peak_extra_bytes is None else f"{row.peak_extra_bytes / 1e6:.1f}"
    speedup = f"{peer_us / row.us:.2f}x" if peer_us else "-"
    return [_time(row.us), _time(row.floor_us), peer, _time(peer_us), speedup, rate, extra]


def _time(us: float | None) -> str:
    return "-" if us is None else f"{us:,.1f}"


def _notes(results: Results, old: Results | None) -> list[str]:
    if results.device == "cuda":
        notes = ["device: CUDA graph replay, with inputs cold in the L2. call: an eager loop, host cost included."]
    else:
        notes = ["No GPU found: these are small CPU cases, which say nothing about GPU speed."]
    if results.matmul_tflops:
        notes.append(f"A large bf16 matmul runs at {results.matmul_tflops:,.0f} TFLOP/s on this card.")
    if old and old.card != results.card:
        # It is the only text of that file to reach the terminal, so its control characters are escaped.
        notes.append(f"The old results are from another card: {repr(old.card)[1:-1]}.")
    if old and {row.key for row in old.rows}.isdisjoint(row.key for row in results.rows):
        notes.append("Nothing was compared: the old results have no row in common with these.")
    for row in results.rows:
        notes += [f"{row.workload}: {peer} was left out ({why})" for peer, why in row.skipped_peers.items()]
        notes += [f"{row.kernel} {row.workload}: wrong result: {row.wrong}"] if row.wrong else []
    return list(dict.fromkeys(notes))


def plot(results: Results, path: Path) -> None:
    """Each contender's time as a multiple of ours, one line per row."""
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter

    rows = [(row, row.us) for row in results.rows if row.us]
    points: dict[str, list[tuple[float, int]]] = {}
    for line, (row, us) in enumerate(rows):
        for name, other in {**row.peers_us, **({"floor": row.floor_us} if row.floor_us else {})}.items():
            points.setdefault(name, []).append((other / us, line))

    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(9, 1.8 + 0.32 * len(rows)), layout="constrained")
        axes = figure.subplots()
        axes.axvline(1, color="black", linewidth=1, label="hub-kernels")
        for name, places in points.items():
            marker = "|" if name == "floor" else "o"
            axes.plot(*zip(*places, strict=True), marker=marker, markersize=8, linestyle="", alpha=0.8, label=name)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(FormatStrFormatter("%gx"))
        axes.set_yticks(range(len(rows)), [f"{r.kernel} {r.workload} ({r.clock}, {us:,.1f} µs)" for r, us in rows])
        axes.set(xlabel="time relative to ours (right of the line is slower)", title=results.card)
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=4)
        save_figure(figure, path)
