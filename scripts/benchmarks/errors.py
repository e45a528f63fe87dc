"""How often `hotlink compare` sees a difference between equal files, and how often it finds a true 3%"""

import os
import shutil
import statistics
from pathlib import Path

from .common import PROJECT, Bench, output_of, table

ROUNDS = 300
METHODS = {"Default": [], "`--race=false`": ["--race=false"]}


def run(bench: Bench) -> None:
    """Each figure comes from four times `--rounds` trials. Run it while the machine is busy."""
    plain, slower = build(bench, ROUNDS), build(bench, ROUNDS * 103 // 100)
    # Neither its folder nor the length of its name may matter.
    copy = bench.folder / "another folder" / "a copy with a much longer name"
    copy.parent.mkdir(exist_ok=True)
    shutil.copy(plain, copy)
    header = ["Method", "B", "Faster", "Slower", "No difference found", "Interval holds the truth", "Margin", "Pairs", "Load"]
    rows = (
        [method, label, *trials(bench, plain, other, truth, options)]
        for method, options in METHODS.items()
        for label, other, truth in [("A copy of A", copy, 1.0), ("3% more work", slower, 1.03)]
    )
    table(f"Verdicts of `hotlink compare --budget={bench.budget:g}`", header, rows)


def build(bench: Bench, rounds: int) -> Path:
    program = bench.folder / f"rounds-{rounds}"
    output_of(["gcc", "-O2", f"-DROUNDS={rounds}", PROJECT / "workloads/rounds.c", "-o", program])
    return program


def trials(bench: Bench, a: Path, b: Path, truth: float, options: list[str]) -> list[str]:
    results = [bench.compare(a, b, ["{}"], *options) for _ in range(4 * bench.rounds)]
    verdicts = [result["verdict"] for result in results]
    return [
        *(str(verdicts.count(verdict)) for verdict in ("faster", "slower", "no difference found")),
        str(sum(result["low"] <= truth <= result["high"] for result in results)),
        f"± {statistics.median(result['high'] - result['low'] for result in results) / 2:.1%}",
        f"{statistics.median(result['pairs'] for result in results):.0f}",
        f"{os.getloadavg()[0]:.1f}",
    ]
