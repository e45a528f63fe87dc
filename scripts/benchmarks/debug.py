"""Time, memory and growth on more than 100 MB of DWARF, beside llvm-bolt"""

import json
import statistics
from collections.abc import Iterator
from pathlib import Path

from .common import BOLT_PASSES, LLVM_BOLT, Bench, Failed, Program, compared, table
from .measure import cost_of, output_of

# No workload has that much DWARF, so the program is several copies of ripgrep, each of them trained.
COPIES = range(5)
LEAST_DWARF = 100e6
MAIN = f"""#include <stdlib.h>
int {", ".join(f"main{copy}(int, char **)" for copy in COPIES)};
int (*mains[])(int, char **) = {{{", ".join(f"main{copy}" for copy in COPIES)}}};
int main(int count, char **words) {{ return mains[atoi(getenv("COPY") ?: "0")](count, words); }}
"""


def run(bench: Bench) -> None:
    program = Program(bench, "ripgrep", "x86_64")
    plain = link_copies(program)
    size = dwarf_bytes(plain)
    if size < LEAST_DWARF:
        raise Failed([plain], 1, f"only {size} bytes of DWARF")
    title = f"Updating {size / 1e6:.0f} MB of DWARF: {len(COPIES)} copies of {program}"
    table(title, ["", "hotlink", "llvm-bolt", "Ratio"], rows(program, plain, train(program, plain)))


def rows(program: Program, plain: Path, profile: Path) -> Iterator[list[str]]:
    outputs, report = [program.path("copies.hotlink"), program.path("copies.bolt")], program.path("copies.json")
    hotlink = program.bench.hotlink
    commands: list[list[str | Path]] = [
        [hotlink, "rewrite", plain, "-o", outputs[0], f"--profile={profile}", f"--report={report}"],
        [LLVM_BOLT, plain, "-o", outputs[1], f"-data={profile}", *BOLT_PASSES, "-update-debug-sections"],
    ]
    rounds = [[cost_of(command) for command in commands] for _ in range(program.bench.rounds)]
    seconds = [statistics.median(cost.seconds for cost in costs) for costs in zip(*rounds, strict=True)]
    peaks = [max(cost.peak_bytes for cost in costs) / 1e9 for costs in zip(*rounds, strict=True)]
    growth = [(dwarf_bytes(output) - dwarf_bytes(plain)) / 1e6 for output in outputs]
    stages = {stage["name"]: stage["seconds"] for stage in json.loads(report.read_text())["stages"]}
    yield ["Time", *compared(seconds[0], seconds[1], "s")]
    yield ["Of that, debug information", f"{stages['update debug info']:.2f} s", "", ""]
    yield ["Peak memory", *compared(peaks[0], peaks[1], "GB")]
    yield ["Growth of debug sections", *(f"{megabytes:+.2f} MB" for megabytes in growth), ""]
    yield ["Output", *(program.verdict(output) for output in outputs), ""]


def link_copies(program: Program) -> Path:
    loaded = output_of(program.link_command("plain", flags=["-Wl,--trace"])).splitlines()
    files = dict.fromkeys(line.partition("(")[0] for line in loaded)
    own = [file for file in files if file.endswith((".rcgu.o", ".rlib"))]
    whole, main, plain = program.path("whole.o"), program.path("main.c"), program.path("copies")
    output_of(["ld.lld-22", "-r", "--force-group-allocation", *own, "-o", whole])
    copies = [program.path(f"{copy}.o") for copy in COPIES]
    for copy, path in enumerate(copies):
        output_of(["objcopy", f"--redefine-sym=main=main{copy}", f"--keep-global-symbol=main{copy}", whole, path])
    main.write_text(MAIN)
    output_of(["clang-22", "-O2", "-fuse-ld=lld", main, *copies, "-lgcc_s", "-Wl,--gc-sections,-q", "-o", plain])
    return plain


def train(program: Program, plain: Path) -> Path:
    instrumented, folder, fdata = (program.path(f"copies.{end}") for end in ("instrumented", "profile", "fdata"))
    output_of([program.bench.hotlink, "rewrite", plain, "-o", instrumented, f"--instrument={folder}"])
    for copy in COPIES:
        output_of(["env", f"COPY={copy}", *program.run_command("train", instrumented)])
    output_of([program.bench.hotlink, "profile", "convert", folder, "-o", fdata])
    return fdata


def dwarf_bytes(binary: Path) -> int:
    sections = (line.split() for line in output_of(["size", "-A", binary]).splitlines())
    return sum(int(words[1]) for words in sections if words and words[0].startswith(".debug_"))
