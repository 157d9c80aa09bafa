"""The results file: one JSON object per line. A later row replaces an earlier one for the same cell."""

import argparse
import json
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.models import CACHE

Row = dict[str, Any]
LIMITS = ("limit", "tight-limit")


class Cell(NamedTuple):
    suite: str
    model: str
    workload: str
    engine: str


class Results:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        rows = map(json.loads, self.path.read_text().splitlines()) if self.path.exists() else []
        self.rows: dict[Cell, Row] = {Cell(*(row[field] for field in Cell._fields)): row for row in rows}

    def record(self, cell: Cell, **figures: Any) -> None:
        self.rows[cell] = cell._asdict() | figures | {"time": datetime.now(UTC).isoformat(timespec="seconds")}
        line = json.dumps(self.rows[cell])
        print(line, flush=True)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            print(line, file=file)

    def timed(self, suite: str, model: str, workload: str) -> dict[str, Row]:
        """The rows of the engines that have a time for this workload."""
        rows = {cell.engine: row for cell, row in self.rows.items() if cell[:3] == (suite, model, workload)}
        return {engine: row for engine, row in rows.items() if "seconds" in row}


def fastest_peer(rows: dict[str, Row]) -> Row | None:
    """The peer with the least time, or least bound: no peer took less."""
    peers = [row for engine, row in rows.items() if not (engine.startswith("regraft") or engine in LIMITS)]
    return min(peers, key=lambda row: (row["seconds"], row["cut_off"]), default=None)


def command_line(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--results", type=Results, default=str(CACHE / "results.jsonl"), help="default: %(default)s")
    return parser


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
