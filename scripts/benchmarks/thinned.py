"""ripgrep as a RISC-V PIE, optimized with plain samples that are drawn from exact counts"""

import random
from collections import Counter
from pathlib import Path

from .common import Bench, Program, table


def run(bench: Bench) -> None:
    program = Program(bench, "ripgrep", "riscv64")
    exact = program.link("counted", f"profile={program.own_profile()}")
    weights = {function["address"]: function["weight"] for function in exact["moved"]}

    def row(samples: int) -> list[str]:
        report = program.link("thinned", f"profile={thin(program, samples)}")
        covered = sum(weights.get(function["address"], 0) for function in report["moved"]) / sum(weights.values())
        totals = report["functions"]
        verdict = program.verdict(program.path("thinned"))
        return [str(samples), str(totals["moved"]), str(totals["split"]), f"{covered:.1%}", verdict]

    header = ["Samples", "Functions moved", "Split", "Their share of the exact weight", "Output"]
    table(f"Thinned counts of {program}", header, map(row, [1_000, 100_000]))


def thin(program: Program, samples: int) -> Path:
    """Each sample is the target of a branch, drawn by the branch's count."""
    branches = [line.split() for line in program.own_profile().read_text().splitlines()]
    targets = [" ".join(fields[3:6]) for fields in branches]
    drawn = Counter(random.Random(1).choices(targets, [int(fields[7]) for fields in branches], k=samples))
    fdata = program.path("thinned.fdata")
    fdata.write_text("no_lbr\n" + "".join(f"{target} {count}\n" for target, count in drawn.items()))
    return fdata
