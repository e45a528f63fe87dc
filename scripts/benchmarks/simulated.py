"""Instructions, cache misses and mispredictions by cachegrind, beside llvm-bolt (minutes for each clang)"""

from pathlib import Path

from .common import Bench, Program, table
from .contest import build_with_bolt
from .measure import output_of

TOOL = "valgrind -q --tool=cachegrind --cache-sim=yes --branch-sim=yes --I1=32768,8,64"


def run(bench: Bench) -> None:
    header = ["Workload", "Build", "Instructions", "Instruction cache misses", "Mispredictions"]
    programs = (Program(bench, name, "x86_64") for name in bench.workloads)
    table("By cachegrind, against the plain link", header, (row for program in programs for row in rows(program)))


def rows(program: Program) -> list[list[str]]:
    build_with_bolt(program, "layout", [])
    program.link("hotlink", f"profile={program.trained_folder()}")
    plain = simulate(program, program.plain())
    return [
        [program.name, tool, *(f"{new / old:.3f}" for new, old in zip(simulate(program, program.path(label)), plain))]
        for tool, label in [("llvm-bolt", "bolt-layout"), ("hotlink", "hotlink")]
    ]


def without_dwarf(program: Program, binary: Path) -> Path:
    """Valgrind 3.19 gives up on clang's DWARF 5. llvm-bolt's output has none, and stripping would break it."""
    if ".debug_info" not in output_of(["readelf", "-SW", binary]):
        return binary
    output_of(["strip", "--strip-debug", binary, "-o", program.path("without-dwarf")])
    return program.path("without-dwarf")


def simulate(program: Program, binary: Path) -> list[int]:
    binary = without_dwarf(program, binary)
    wrapper, result = program.path("under-cachegrind"), program.path("cachegrind.out")
    wrapper.write_text(f'#!/bin/sh\nexec {TOOL} --cachegrind-out-file="$RESULT" "$BINARY" "$@"\n')
    wrapper.chmod(0o755)
    output_of(["env", f"RESULT={result}", f"BINARY={binary}", *program.run_command("measure", wrapper)])
    lines = dict(line.split(":", 1) for line in result.read_text().splitlines() if line.startswith(("events:", "summary:")))
    total = dict(zip(lines["events"].split(), map(int, lines["summary"].split())))
    return [total["Ir"], total["I1mr"], total["Bcm"] + total["Bim"]]
