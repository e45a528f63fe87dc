"""Link time, memory, run time and size of the first workload, beside llvm-bolt, each with its own profile"""

from collections.abc import Iterator
from pathlib import Path

from .common import HOSTS, Bench, Program, compared, table
from .measure import cost_of, output_of


def run(bench: Bench) -> None:
    program = bench.headline()
    table(f"Optimizing {program}", ["", "hotlink", "llvm-bolt", "Ratio"], rows(program))


def rows(program: Program) -> Iterator[list[str]]:
    profile = f"profile={program.trained_folder()}"
    bolt = cost_of(program.bolt_command("bolt", program.bolt_profile()))
    outputs = [program.path("hotlink"), program.path("bolt")]

    program.plain()
    plain_peak = cost_of(program.link_command("plain"), whole_tree=True).peak_bytes
    for host, options in HOSTS.items():
        link = program.link_command("hotlink", profile, *options)
        # llvm-bolt is not charged for the -q link that it needs; hotlink is.
        yield [f"Time added to a plain link, {host}", *compared(program.seconds_added(link), bolt.seconds, "s")]
        peak = cost_of(link, whole_tree=True).peak_bytes
        shares = compared(peak / plain_peak, bolt.peak_bytes / plain_peak, "times")
        yield [f"Peak memory against the plain link's {plain_peak / 1e9:.2f} GB, {host}", *shares]
    yield ["Run time against the plain link", *program.race(*outputs), ""]

    plain_size = stripped(program.plain()).stat().st_size
    small = [stripped(output) for output in outputs]
    yield ["File growth, stripped", *(f"{file.stat().st_size / plain_size - 1:.1%}" for file in small), ""]
    yield ["After GNU strip", *(program.verdict(file) for file in small), ""]


def stripped(binary: Path) -> Path:
    output = binary.with_name(f"{binary.name}.stripped")
    output_of(["strip", binary, "-o", output])
    return output
