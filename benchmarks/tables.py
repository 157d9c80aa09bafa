"""Print the results as Markdown tables, and optionally draw the main suite's chart."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import geometric_mean

from benchmarks.engines import TRANSFORMERS
from benchmarks.models import RACE_MODELS
from benchmarks.race import START, SUITES, WIDTHS
from benchmarks.results import Cell, Results, Row, command_line, fastest_peer
from benchmarks.workloads import WORKLOADS

NOTES = (
    "A time is the median of its runs, or one run where marked †. "
    "> marks a run that was stopped there, and a ratio that rests on one. The fastest peer is bold. "
    "Engines run in bfloat16 unless named otherwise, and the speed over transformers is over its faster dtype."
)


def markdown(title: str, rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(column for row in sorted(rows, key=len, reverse=True) for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    return f"### {title}\n\n" + "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _seconds(row: Row, fastest: Row | None) -> str:
    if "error" in row:
        return "fails" if row["started"] else "does not start"
    text = f"{row['seconds']:.{2 if row['seconds'] < 10 else 1}f}"
    if row.get("cut_off"):
        return f"> {text}"
    text += "†" if len(row.get("runs", [])) == 1 else ""
    return f"**{text}**" if row is fastest else text


def _speed_up(ours: Iterable[Row], theirs: list[Row]) -> str:
    ratio = geometric_mean(peer["seconds"] / row["seconds"] for row, peer in zip(ours, theirs, strict=True))
    return f"{'> ' if any(peer['cut_off'] for peer in theirs) else ''}{ratio:.2f}x"


def _faster_transformers(timed: dict[str, Row]) -> Row | None:
    return fastest_peer({engine: row for engine, row in timed.items() if engine in TRANSFORMERS})


def _line(results: Results, suite: str, model: str, workload: str) -> dict[str, str]:
    timed = results.timed(suite, model, workload)
    ours, fastest = timed.get("regraft"), fastest_peer(timed)
    line = {"model": model} | ({} if workload == START else {"workload": workload})
    for engine in SUITES[suite].engines:
        if row := results.rows.get(Cell(suite, model, workload, engine)):
            line[engine] = _seconds(row, fastest)
    if ours and (limit := timed.get("limit")):
        line["share of limit"] = f"{limit['seconds'] / ours['seconds']:.0%}"
        if suite == "shapes":
            rate = limit["weight_bytes"] / ours["seconds"]
            line["weights read, GB/s"] = f"{rate / 1e9:.1f}"
            line["share of bandwidth"] = f"{rate / limit['bandwidth']:.0%}"
    if ours and (limit := timed.get("tight-limit")):
        line["share of tight limit"] = f"{limit['seconds'] / ours['seconds']:.0%}"
    for width, peers in WIDTHS.items():
        own, rival = timed.get(f"regraft-{width}"), fastest_peer({name: timed[name] for name in peers if name in timed})
        for title, other in (("bfloat16", ours), ("its fastest peer", rival)):
            line |= {f"{width} over {title}": _speed_up([own], [other])} if own and other else {}
    if ours and fastest and suite in ("main", "gguf") and workload != START:
        line["speed over fastest peer"] = _speed_up([ours], [fastest])
    if ours and (stock := _faster_transformers(timed)):
        line["speed over transformers"] = _speed_up([ours], [stock])
    return line


def _lines(results: Results, suite: str, workloads: Iterable[str]) -> list[dict[str, str]]:
    present = {cell[:3] for cell in results.rows}
    places = [(suite, model, workload) for model in SUITES[suite].models for workload in workloads]
    return [_line(results, *place) for place in places if place in present]


def _geometric_means(results: Results) -> Iterator[str]:
    cells = [results.timed("main", model, workload) for model in ("dense", "moe") for workload in WORKLOADS]
    rivals = {
        "the fastest peer": list(map(fastest_peer, cells)),
        "the fastest peer in bfloat16": [
            fastest_peer({engine: row for engine, row in cell.items() if "float32" not in engine}) for cell in cells
        ],
        "transformers in its faster dtype": list(map(_faster_transformers, cells)),
    }
    ours = [cell.get("regraft") for cell in cells]
    if means := [f"{_speed_up(ours, rows)} {name}" for name, rows in rivals.items() if all(ours) and all(rows)]:
        yield f"Geometric mean of the eight dense and MoE cells: {'; '.join(means)}."


def _ceilings(results: Results, suite: str) -> Iterator[str]:
    if limits := [row for cell, row in results.rows.items() if (cell.suite, cell.engine) == (suite, "limit")]:
        bandwidths, rates = ([row[name] / 1e9 for row in limits] for name in ("bandwidth", "flops"))
        yield (
            f"The ceilings measured for the limit: {min(bandwidths):.0f} to {max(bandwidths):.0f} GB/s, "
            f"and {min(rates):.0f} to {max(rates):.0f} GFLOP/s."
        )


def sections(results: Results) -> Iterator[str]:
    times = [row["time"] for row in results.rows.values()]
    yield f"Measured from {min(times)} to {max(times)}. {NOTES}"
    for suite in SUITES:
        if lines := _lines(results, suite, WORKLOADS):
            yield markdown(SUITES[suite].title, lines)
            yield from _geometric_means(results) if suite == "main" else ()
            yield from _ceilings(results, suite)
        if lines := _lines(results, suite, [START]):
            yield markdown("Seconds to the first token from a cold process, imports included", lines)
    measures: dict[str, list[dict[str, str]]] = {}
    for cell, row in results.rows.items():
        if "figures" in row:
            figures = {name: f"{value:.3g}" for name, value in row["figures"].items()}
            measures.setdefault(cell.workload, []).append({"model": cell.model} | figures)
    for name, lines in measures.items():
        yield markdown(name.capitalize(), lines)


def draw_chart(results: Results, file: Path) -> None:
    """Each engine's speed as a share of the limit, which puts all twelve cells on one scale."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch
    from matplotlib.ticker import PercentFormatter

    colours = {"regraft": "#d9480f", "llama.cpp": "#1c7ed6", "vllm": "#74c0fc", "transformers": "#adb5bd"}
    names = {"dense": "SmolLM2-135M (dense)", "moe": "Granite 3.1 1B (MoE)", "jamba": "Jamba, 302M random weights"}
    figure = Figure(figsize=(11, 4), layout="constrained")
    for axes, model in zip(figure.subplots(1, 3, sharex=True, sharey=True), RACE_MODELS, strict=True):
        for place, workload in enumerate(WORKLOADS):
            timed = results.timed("main", model, workload)
            for offset, (engine, colour) in enumerate(colours.items()):
                cells = (Cell("main", model, workload, name) for name in (engine, f"{engine}-float32"))
                rows = [results.rows[cell] for cell in cells if cell in results.rows]
                if rows and "limit" in timed:
                    row = min(rows, key=lambda row: row.get("seconds", math.inf))
                    share = timed["limit"]["seconds"] / row.get("seconds", math.inf)
                    style = {"fill": False, "edgecolor": colour} if row.get("cut_off") else {"color": colour}
                    bar = axes.barh(place + 0.21 * (offset - 1.5), share, 0.18, **style)
                    label = _seconds(row, None).rstrip("†") + (" s" if share else "")
                    axes.bar_label(bar, [label], padding=3, fontsize=8)
        axes.axvline(1, color="#868e96", linestyle=":", linewidth=1, zorder=0)
        axes.set_title(names[model], fontsize=11)
        axes.set_yticks(range(len(WORKLOADS)), WORKLOADS)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.2)
    axes.invert_yaxis()
    handles = [Patch(color=colour, label=engine) for engine, colour in colours.items()]
    figure.legend(handles=handles, loc="outside upper center", ncols=len(handles), frameon=False)
    caption = (
        "Speed as a share of the machine's estimated limit (longer is faster). "
        "Each peer is in its best raced dtype. A hollow bar is a bound: that run was stopped."
    )
    figure.supxlabel(caption, fontsize=9)
    figure.savefig(file, dpi=150)


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--chart", type=Path, help="an .svg or .png file to write; needs matplotlib")
    args = parser.parse_args()
    if not args.results.rows:
        parser.error(f"{args.results.path} holds no results; run python -m benchmarks.race first")
    print("\n\n".join(sections(args.results)))
    if args.chart:
        draw_chart(args.results, args.chart)


if __name__ == "__main__":
    main()
