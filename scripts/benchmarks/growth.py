"""How much a stripped file grows, on each machine and with each linker"""

from collections.abc import Iterator

from .common import Bench, Program, growth, output_of, stripped, table

# The others are measured on x86-64 alone.
LINKERS = {"lld": "lld", "mold": "mold", "GNU ld": "bfd"}


def run(bench: Bench) -> None:
    programs = [Program(bench, name, arch) for name in bench.workloads for arch in bench.arches]
    header = ["Workload", "Linker", "Plain link", "Growth", "With `bat`", "Stripped output"]
    table("Growth after `strip`", header, (row for program in programs for row in rows(program)))


def rows(program: Program) -> Iterator[list[str]]:
    profile = f"profile={program.trained_folder()}"
    for name, linker in LINKERS.items():
        if linker != "lld" and program.arch != "x86_64":
            continue
        files = []
        for label, options in [("plain", []), ("hotlink", [profile]), ("bat", [profile, "bat"])]:
            output_of(program.link_command(f"{linker}-{label}", *options, flags=[f"-fuse-ld={linker}"]))
            files.append(stripped(program.path(f"{linker}-{label}"), program.arch))
        plain, *outputs = files
        size = f"{plain.stat().st_size / 1e6:.1f} MB"
        yield [str(program), name, size, *(growth(plain, file) for file in outputs), program.verdict(outputs[0])]
