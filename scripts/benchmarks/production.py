"""What the benchmarks of sampled and stale profiles share."""

from dataclasses import dataclass
from pathlib import Path

from .common import BOLT_PASSES, LLVM_BOLT, Program, table
from .measure import Command, output_of
from .simulated import simulate

TRAINING_RUNS = 8


@dataclass
class Contest:
    """Builds of one program. The gain of each is given as a share of the first one's."""

    title: str
    program: Program
    plain: Path
    builds: dict[str, Path]

    def by_time(self) -> None:
        ratios = self.program.race(*self.builds.values(), baseline=self.plain)
        self.show("Run time against plain", ratios)

    def by_cachegrind(self) -> None:
        plain, *misses = (simulate(self.program, binary)[1] for binary in [self.plain, *self.builds.values()])
        self.show("Instruction cache misses against plain", [f"{count / plain:.3f}" for count in misses])

    def show(self, measure: str, ratios: list[str]) -> None:
        """A ratio may be followed by its margin."""
        shares = shares_of_first([1 - float(ratio.split()[0]) for ratio in ratios])
        table(self.title, ["Build", measure, "Share of the gain"], zip(self.builds, ratios, shares, strict=True))


def shares_of_first(gains: list[float]) -> list[str]:
    return [f"{gain / gains[0]:.0%}" if gains[0] > 0 else "none to share" for gain in gains]


def record(program: Program, binary: Path) -> Path:
    return sample(program.run_command("train", binary), binary.with_name(f"{binary.name}.perf.data"))


def sample(training: Command, recording: Path) -> Path:
    """Samples with a timer, at 10 kHz."""
    if not recording.exists():
        perf: Command = ["perf", "record", "-N", "-e", "cpu-clock:u", "-F", "10000", "-o", recording, "--"]
        repeat = ["sh", "-ec", f'for run in $(seq {TRAINING_RUNS}); do "$@"; done', "sh"]
        output_of([*perf, *repeat, *training])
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
