"""Instructions of the measuring run on AArch64 and RISC-V, counted by the emulator for both tools alike"""

from pathlib import Path

from .common import PROJECT, Bench, Failed, Program, table
from .measure import output_of


def run(bench: Bench) -> None:
    plugin = bench.folder / "count.so"
    output_of(["gcc", "-O2", "-shared", "-fPIC", PROJECT / "workloads/count.c", "-o", plugin])
    programs = [Program(bench, name, arch) for name in bench.workloads for arch in bench.arches if arch != "x86_64"]
    header = ["Workload", "hotlink", "llvm-bolt", "Ratio"]
    table("Instructions against the plain link", header, (row(plugin, program) for program in programs))


def row(plugin: Path, program: Program) -> list[str]:
    program.link("hotlink", f"profile={program.trained_folder()}")
    (plain, expected), (ours, printed) = (count(plugin, program, file) for file in [program.plain(), program.path("hotlink")])
    if printed != expected:
        return [str(program), "wrong output", "", ""]
    try:
        output_of(program.bolt_command("bolt", program.profile()))
        theirs, printed = count(plugin, program, program.path("bolt"))
    except Failed:
        return [str(program), f"{ours / plain:.3f}", "fails", ""]
    bolt = [f"{theirs / plain:.3f}", f"{ours / theirs:.3f}"] if printed == expected else ["wrong output", ""]
    return [str(program), f"{ours / plain:.3f}", *bolt]


def count(plugin: Path, program: Program, binary: Path) -> tuple[int, str]:
    """Also returns what the program prints."""
    counts = program.path("instructions")
    counts.write_text("")
    printed = output_of(["env", f"QEMU_PLUGIN={plugin},to={counts}", *program.run_command("measure", binary)])
    return sum(map(int, counts.read_text().split())), printed
