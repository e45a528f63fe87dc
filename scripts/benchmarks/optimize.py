"""Link time, memory, run time and size of the first workload, beside llvm-bolt, each with its own profile"""

from collections.abc import Iterator
from pathlib import Path

from .common import Bench, Program, compared, table
from .measure import cost_of, output_of


def run(bench: Bench) -> None:
    program = bench.headline()
    table(f"Optimizing {program}", ["", "hotlink", "llvm-bolt", "Ratio"], rows(program))


def rows(program: Program) -> Iterator[list[str]]:
    link = program.link_command("hotlink", f"profile={program.trained_folder()}")
    bolt = cost_of(program.bolt_command("bolt", program.bolt_profile()))
    outputs = [program.path("hotlink"), program.path("bolt")]

    # llvm-bolt is not charged for the -q link that it needs; hotlink is.
    yield ["Time added to a plain link", *compared(program.seconds_added(link), bolt.seconds, "s")]
    peak = cost_of(link, whole_tree=True).peak_bytes
    yield ["Peak memory", *compared(peak / 1e9, bolt.peak_bytes / 1e9, "GB")]
    plain_peak = cost_of(program.link_command("plain"), whole_tree=True).peak_bytes
    yield ["Peak memory against the plain link", f"{peak / plain_peak:.2f}", f"{bolt.peak_bytes / plain_peak:.2f}", ""]
    yield ["Run time against the plain link", *program.race(*outputs), ""]

    plain_size = stripped(program.plain()).stat().st_size
    small = [stripped(output) for output in outputs]
    yield ["File growth, stripped", *(f"{file.stat().st_size / plain_size - 1:.1%}" for file in small), ""]
    yield ["After GNU strip", *(program.verdict(file) for file in small), ""]


def stripped(binary: Path) -> Path:
    output = binary.with_name(f"{binary.name}.stripped")
    output_of(["strip", binary, "-o", output])
    return output
