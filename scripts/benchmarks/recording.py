"""Time and memory to read a perf.data of the first workload, beside perf2bolt (12 GB for clang)"""

import struct
from collections.abc import Iterator
from pathlib import Path

from .common import Bench, Program, compared, table
from .measure import Command, Cost, cost_of
from .production import perf2bolt_command, record


def run(bench: Bench) -> None:
    program = bench.headline()
    table(f"Reading a recording of {program}", ["", "hotlink", "Against", "Ratio"], rows(program))


def rows(program: Program) -> Iterator[list[str]]:
    binary = program.with_relocations()
    recording = record(program, binary)

    def convert(source: Path) -> Cost:
        command: Command = [program.bench.hotlink, "profile", "convert", source, "-o", program.path("converted.fdata")]
        return min((cost_of(command) for _ in range(program.bench.rounds)), key=lambda cost: cost.seconds)

    ours = convert(recording)
    theirs = cost_of(perf2bolt_command(binary, recording, program.path("samples.fdata")))
    larger = convert(repeated(recording, 10))
    for label, cost, base in [("against perf2bolt", ours, theirs), ("at ten times the samples", larger, ours)]:
        yield [f"Time, {label}", *compared(cost.seconds, base.seconds, "s")]
        yield [f"Peak memory, {label}", *compared(cost.peak_bytes / 1e9, base.peak_bytes / 1e9, "GB")]


def repeated(recording: Path, times: int) -> Path:
    """A copy in which the records come several times. It leaves out the sections that follow them."""
    contents = recording.read_bytes()
    start, size = struct.unpack_from("<QQ", contents, 40)
    header = contents[:48] + struct.pack("<Q", size * times) + bytes(48) + contents[104:start]
    copy = recording.with_suffix(".larger")
    copy.write_bytes(header + contents[start : start + size] * times)
    return copy
