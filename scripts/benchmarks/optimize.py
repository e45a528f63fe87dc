"""Link time, memory, run time and size of the first workload, beside llvm-bolt, each with its own profile"""

from collections.abc import Iterator

from .common import HOSTS, Bench, Program, compared, growth, stripped, table
from .measure import cost_of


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

    plain, *small = (stripped(file) for file in [program.plain(), *outputs])
    yield ["File growth, stripped", *(growth(plain, file) for file in small), ""]
    yield ["After GNU strip", *(program.verdict(file) for file in small), ""]
