"""What the benchmarks of sampled and stale profiles share."""

import re
from dataclasses import dataclass
from pathlib import Path

from .common import BOLT_PASSES, LLVM_BOLT, PROJECT, Program, table
from .measure import Command, output_of

TRAINING_RUNS = 8


@dataclass
class Contest:
    """Builds of one program. The gain of each is given as a share of the first one's."""

    title: str
    program: Program
    plain: Path
    builds: dict[str, Path]

    def by_time(self) -> None:
        race: Command = [PROJECT / "workloads/race", self.program.name, str(self.program.bench.rounds)]
        lines = [line.split() for line in output_of([*race, self.plain, *self.builds.values()]).splitlines()[1:]]
        shares = shares_of_first([1 - float(ratio) for ratio, *_ in lines])
        rows = ([label, " ± ".join(line[:2]), share] for label, line, share in zip(self.builds, lines, shares))
        table(self.title, ["Build", "Run time against plain", "Share of the gain"], rows)

    def by_cachegrind(self) -> None:
        plain = self.cache_misses(self.plain)
        ratios = [self.cache_misses(build) / plain for build in self.builds.values()]
        shares = shares_of_first([1 - ratio for ratio in ratios])
        rows = ([label, f"{ratio:.3f}", share] for label, ratio, share in zip(self.builds, ratios, shares))
        table(self.title, ["Build", "Instruction cache misses against plain", "Share of the gain"], rows)

    def cache_misses(self, binary: Path) -> int:
        wrapper, log = self.program.path("under-cachegrind"), self.program.path("cachegrind.log")
        tool = "valgrind --tool=cachegrind --cache-sim=yes --I1=32768,8,64 --cachegrind-out-file=/dev/null"
        wrapper.write_text(f'#!/bin/sh\nexec {tool} --log-file="$LOG" "$BINARY" "$@"\n')
        wrapper.chmod(0o755)
        output_of(["env", f"LOG={log}", f"BINARY={binary}", *self.program.run_command("measure", wrapper)])
        return int(re.findall(r"I1 +misses: +([\d,]+)", log.read_text())[0].replace(",", ""))


def shares_of_first(gains: list[float]) -> list[str]:
    return [f"{gain / gains[0]:.0%}" if gains[0] > 0 else "none to share" for gain in gains]


def record(program: Program, binary: Path) -> Path:
    """Samples the training input with a timer, at 10 kHz."""
    recording = binary.with_name(f"{binary.name}.perf.data")
    if not recording.exists():
        perf: Command = ["perf", "record", "-N", "-e", "cpu-clock:u", "-F", "10000", "-o", recording, "--"]
        repeat = ["sh", "-ec", f'for run in $(seq {TRAINING_RUNS}); do "$@"; done', "sh"]
        output_of([*perf, *repeat, *program.run_command("train", binary)])
    return recording


def perf2bolt_command(binary: Path, recording: Path, fdata: Path) -> Command:
    return [Path(LLVM_BOLT).with_name("perf2bolt"), binary, "-ba", "-p", recording, "-o", fdata]


def by_hotlink(program: Program, label: str, binary: Path, profile: Path, *options: str) -> Path:
    output = program.path(label)
    if not output.exists():
        output_of([program.bench.hotlink, "rewrite", binary, "-o", output, f"--profile={profile}", *options])
    return output


def by_bolt(program: Program, label: str, binary: Path, profile: Path, *options: str) -> Path:
    output = program.path(label)
    if not output.exists():
        output_of([LLVM_BOLT, binary, "-o", output, f"-data={profile}", *BOLT_PASSES, *options])
    return output
