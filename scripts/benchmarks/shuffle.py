"""Fails unless every workload runs shuffled on each ISA, with 95% of its functions moved"""

import sys
from collections.abc import Iterator

from .common import Bench, Program, table


def run(bench: Bench) -> None:
    failed = []

    def rows() -> Iterator[list[str]]:
        for program in (Program(bench, name, arch) for name in bench.workloads for arch in bench.arches):
            functions = program.link("shuffled", "shuffle=1")["functions"]
            share = functions["moved"] / functions["total"]
            verdict = program.verdict(program.path("shuffled"))
            if share < 0.95 or verdict != "runs":
                failed.append(str(program))
            yield [str(program), str(functions["total"]), f"{share:.2%}", verdict]

    table("Shuffled", ["Workload", "Functions", "Moved", "Output"], rows())
    if failed:
        sys.exit(f"bench: shuffling fails for {', '.join(failed)}")
