"""What the benchmarks share: linking, training and racing the workloads, and printing tables."""

import json
import lzma
import statistics
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from .measure import Command, cost_of
from .measure import Failed as Failed
from .measure import output_of as output_of

PROJECT = Path(__file__).resolve().parents[2]
WORKLOAD = PROJECT / "workloads/workload"
WORKLOADS = ["clang", "python", "sqlite", "ripgrep"]
# Built from source with PGO and LTO, for x86-64 alone. The first link of each takes minutes.
FROM_SOURCE = ["python-pgo", "postgres-pgo"]
ARCHES = ["x86_64", "aarch64", "riscv64"]
LLVM_BOLT = "/usr/lib/llvm-22/bin/llvm-bolt"
HOSTS = {"built-in lld": [], "installed lld": ["linker=/usr/bin/ld.lld-22"]}
BOLT_PASSES = [
    "-reorder-blocks=ext-tsp",
    "-reorder-functions=cdsort",
    "-split-functions",
    "-split-all-cold",
    "-split-eh",
]


@dataclass
class Bench:
    hotlink: Path
    workloads: list[str]
    arches: list[str]
    rounds: int
    budget: float
    given_profile: Path | None
    folder: Path

    @cached_property
    def linker_dir(self) -> str:
        return output_of([self.hotlink, "linker-dir"]).strip()

    def compare(self, a: Path, b: Path, command: Command, *options: str) -> Any:
        """The result of `hotlink compare`, which fails if the two behave differently."""
        compare: Command = [self.hotlink, "compare", a, b, "--json", f"--budget={self.budget}", *options]
        return json.loads(output_of([*compare, "--", *command]))

    def race(self, a: Path, b: Path, command: Command) -> str:
        """B's time over A's, with its 95% margin."""
        result = self.compare(a, b, command, "--race", "--precision=0.5")
        return f"{result['ratio']:.3f} ± {(result['high'] - result['low']) / 2:.3f}"

    def rewrite(self, file: Path, output: Path, *options: str) -> Any:
        """Returns the report."""
        report = self.folder / "rewritten.json"
        output_of([self.hotlink, "rewrite", file, "-o", output, f"--report={report}", *options])
        return json.loads(report.read_text())

    def headline(self) -> "Program":
        return Program(self, self.workloads[0], "x86_64")


@dataclass
class Program:
    """A workload on one architecture. Each build of it is known by a label."""

    bench: Bench
    name: str
    arch: str

    def __str__(self) -> str:
        return f"{self.name} on {self.arch}"

    def path(self, label: str) -> Path:
        return self.bench.folder / f"{self.name}.{self.arch}.{label}"

    def link_command(self, label: str, *options: str, flags: Sequence[str] = ()) -> Command:
        """Links through hotlink if there are `options`, which are given without their prefix."""
        hosted = [f"-B{self.bench.linker_dir}", *(f"-Wl,--hotlink-{option}" for option in options)]
        return [WORKLOAD, "link", self.name, self.arch, self.path(label), *flags, *(hosted if options else [])]

    def link(self, label: str, *options: str) -> Any:
        """Links through hotlink, and returns the report."""
        report = self.path(f"{label}.json")
        output_of(self.link_command(label, *options, f"report={report}"))
        return json.loads(report.read_text())

    def plain(self) -> Path:
        return self.link_once("plain")

    def with_relocations(self) -> Path:
        return self.link_once("q", "-Wl,-q")

    def link_once(self, label: str, *flags: str) -> Path:
        if not self.path(label).exists():
            output_of(self.link_command(label, flags=flags))
        return self.path(label)

    def seconds_added(self, command: Command) -> float:
        """The median of how much longer `command` takes than a plain link just before it."""
        self.plain()
        plain = self.link_command("plain")
        pairs = [(cost_of(plain).seconds, cost_of(command).seconds) for _ in range(self.bench.rounds)]
        return statistics.median(other - base for base, other in pairs)

    def run_command(self, verb: str, binary: Path) -> Command:
        return [WORKLOAD, verb, self.name, self.arch, binary]

    def verdict(self, binary: Path) -> str:
        """'runs' if `binary` gives the plain link's output."""
        expected = self.path("expected")
        if not expected.exists():
            expected.write_text(output_of(self.run_command("measure", self.plain())))
        try:
            return "runs" if output_of(self.run_command("measure", binary)) == expected.read_text() else "wrong output"
        except Failed:
            return "crashes"

    def profile(self) -> Path:
        """The profile that the user gave, or else hotlink's own."""
        given = self.bench.given_profile
        if not given or self != self.bench.headline():
            return self.own_profile()
        if given.suffix != ".xz":
            return given
        self.path("given.fdata").write_bytes(lzma.decompress(given.read_bytes()))
        return self.path("given.fdata")

    def trained_folder(self) -> Path:
        """hotlink's profile of the training run."""
        folder = self.path("profile")
        if not folder.exists():
            self.link("instrumented", f"instrument={folder}")
            output_of(self.run_command("train", self.path("instrumented")))
        return folder

    def own_profile(self) -> Path:
        """The same as an .fdata file, which both tools read."""
        fdata = self.path("fdata")
        if not fdata.exists():
            output_of([self.bench.hotlink, "profile", "convert", self.trained_folder(), "-o", fdata])
        return fdata

    def bolt_profile(self) -> Path:
        """The profile that the user gave, or else llvm-bolt's own (21 GB for clang)."""
        if self.bench.given_profile and self == self.bench.headline():
            return self.profile()
        fdata, counting = self.path("bolt.fdata"), self.path("bolt-counting")
        if not fdata.exists():
            output_of(self.bolt_instrument_command(counting, fdata))
            output_of(self.run_command("train", counting))
        return fdata

    def bolt_instrument_command(self, output: Path, fdata: Path) -> Command:
        return [LLVM_BOLT, self.with_relocations(), "-instrument", f"-instrumentation-file={fdata}", "-o", output]

    def bolt_command(self, label: str, profile: Path) -> Command:
        return [LLVM_BOLT, self.with_relocations(), "-o", self.path(label), f"-data={profile}", *BOLT_PASSES]

    def race(self, *binaries: Path, baseline: Path | None = None) -> list[str]:
        """Each build's run time as a ratio to the baseline's or the plain link's, with its 95% margin."""
        command = self.run_command("measure", Path("{}"))
        return [self.bench.race(baseline or self.plain(), binary, command) for binary in binaries]


def build_hotlink() -> Path:
    output_of(["cargo", "build", "--release", "--locked", "--features=lld", "--manifest-path", PROJECT / "Cargo.toml"])
    return PROJECT / "target/release/hotlink"


def temporary_folder() -> "tempfile.TemporaryDirectory[str]":
    """On the build's disk, since /tmp may be memory and the files are large."""
    (PROJECT / "target").mkdir(exist_ok=True)
    return tempfile.TemporaryDirectory(prefix="bench-", dir=PROJECT / "target")


def stripped(binary: Path, arch: str = "x86_64") -> Path:
    output = binary.with_name(f"{binary.name}.stripped")
    output_of([f"{arch}-linux-gnu-strip", binary, "-o", output])
    return output


def growth(before: Path, after: Path) -> str:
    return f"{after.stat().st_size / before.stat().st_size - 1:.1%}"


def weight_optimized(report: Any) -> str:
    return f"{report['profile']['optimized_percent']:.2f}%"


def compared(ours: float, theirs: float, unit: str) -> list[str]:
    return [f"{ours:.2f} {unit}", f"{theirs:.2f} {unit}", f"{ours / theirs:.3f}"]


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints Markdown, each row as soon as it is measured."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
