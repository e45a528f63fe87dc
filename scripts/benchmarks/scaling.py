"""Time and memory at ten times the size: more functions, and more blocks in one function"""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .common import Bench, output_of, table
from .measure import Command, Cost, cost_of


@dataclass
class Block:
    """A call, a test and a branch, in 16 bytes."""

    code: str
    branch_offset: int
    reach_in_blocks: int
    prologue: str = ""


BLOCK_SIZE = 16
BLOCKS = {
    "x86_64": Block("call {callee}; test $0x10000, %eax; {{disp32}} jne {target}", 10, 1 << 20),
    "aarch64": Block("bl {callee}; add w1, w0, 1; tst w1, 1; b.ne {target}", 12, 50_000),
    "riscv64": Block("call {callee}; andi t0, a0, 1; bnez t0, {target}", 12, 200, ".option norvc; .option norelax"),
}
# Functions, and blocks in each.
SHAPES = [((10_000, 10), (100_000, 10)), ((1, 10_000), (1, 100_000))]
JOBS = ["profile", "instrument", "shuffle", "verify"]


def run(bench: Bench) -> None:
    def rows() -> Iterator[list[str]]:
        for arch in bench.arches:
            for shapes in SHAPES:
                programs = [generate(bench.folder, arch, *shape) for shape in shapes]
                cells = [growth(*(least_cost(bench, job, path) for path in programs)) for job in JOBS]
                yield [arch, "{:,} × {:,}".format(*shapes[1]), *cells]

    table("Scaling, and the ratios to a tenth of the size", ["Machine", "Functions × blocks", *JOBS], rows())


def growth(small: Cost, large: Cost) -> str:
    time = f"{large.seconds:.1f} s ({large.seconds / small.seconds:.0f})"
    return f"{time}, {large.peak_bytes >> 20} MiB ({large.peak_bytes / small.peak_bytes:.0f})"


def least_cost(bench: Bench, job: str, path: Path) -> Cost:
    values = {"profile": f"{path}.fdata", "instrument": f"{path}.counts", "shuffle": "1"}
    command: Command = [bench.hotlink, "verify", path, f"{path}.shuffle"]
    if job in values:
        command = [bench.hotlink, "rewrite", path, "-o", f"{path}.{job}", f"--{job}={values[job]}"]
    return min((cost_of(command) for _ in range(bench.rounds)), key=lambda cost: cost.seconds)


def generate(folder: Path, arch: str, functions: int, blocks: int) -> Path:
    """Links a program whose blocks each call a function and branch at random, and writes a profile for it."""
    draw, path, form = random.Random(1), folder / f"scaling-{arch}-{functions}-{blocks}", BLOCKS[arch]
    # Written as they are made, because a child's peak memory starts from this process's.
    with open(f"{path}.s", "w") as code, open(f"{path}.fdata", "w") as profile:
        print(form.prologue, ".globl main", "main: ret", sep="\n", file=code)
        for name in (f"f{function}" for function in range(functions)):
            print(f".globl {name}; .type {name}, @function; {name}: .cfi_startproc", file=code)
            for block in range(blocks):
                callee = f"f{draw.randrange(functions)}"
                target = draw.randrange(max(0, block - form.reach_in_blocks), min(blocks, block + form.reach_in_blocks))
                print(f".L{name}_{block}:", form.code.format(callee=callee, target=f".L{name}_{target}"), file=code)
                start = block * BLOCK_SIZE
                for source, function, offset in [
                    (start, callee, 0),
                    (start + form.branch_offset, name, target * BLOCK_SIZE),
                    (start + form.branch_offset, name, start + BLOCK_SIZE),
                ]:
                    print(f"1 {name} {source:x} 1 {function} {offset:x} 0 {draw.randrange(1000)}", file=profile)
            print(f"ret; .cfi_endproc; .size {name}, . - {name}", file=code)
    output_of(["clang-22", f"--target={arch}-linux-gnu", "-fuse-ld=lld", "-Wl,-q", f"{path}.s", "-o", path])
    return path
