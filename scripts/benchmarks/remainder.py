"""Where the optimized program still spends its time, by timer samples of the measuring run"""

import bisect
import re
from collections import Counter
from collections.abc import Iterator
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from .common import Bench, Program, output_of, table

SAMPLE = re.compile(r"\s*[0-9a-f]+ (\S+)\+0x([0-9a-f]+) \((.*)\)")
INSTRUCTION = re.compile(r"\s*([0-9a-f]+):\s+(\w+)\s*(.*)")
LABEL = re.compile(r"^[0-9a-f]+ <(.*)>:$", re.MULTILINE)


class Place(Enum):
    """The first that fits counts."""

    OUTSIDE = "The kernel, libraries and other programs"
    ENTRY = "A function's first instruction"
    AFTER_TRANSFER = "The first one after a call or a branch"
    TRANSFER = "Calls, returns and branches"
    SAVE = "Saves and restores"
    MEMORY = "Other uses of memory"
    OTHER = "All others"


class Instruction(NamedTuple):
    offset: int
    mnemonic: str
    operands: str

    def is_transfer(self) -> bool:
        return self.mnemonic.startswith(("j", "call", "ret"))


def run(bench: Bench) -> None:
    columns = [places_in(Program(bench, name, "x86_64")) for name in bench.workloads]
    rows = ([place.value, *(f"{column[place] / column.total():.0%}" for column in columns)] for place in Place)
    table("Time of the optimized program", ["Waiting for", *bench.workloads], rows)


def places_in(program: Program) -> Counter[Place]:
    binary, recording = program.path("hotlink"), program.path("remainder.data")
    program.link("hotlink", f"profile={program.trained_folder()}")
    output_of(["perf", "record", "-e", "cpu-clock", "-F", "10000", "-o", recording, *program.run_command("measure", binary)])
    lines = output_of(["perf", "script", "-i", recording, "-F", "ip,sym,symoff,dso", "--no-demangle"]).splitlines()
    samples = [(it[1], int(it[2], 16)) for it in map(SAMPLE.fullmatch, lines) if it and it[3] == str(binary)]
    listings = dict(disassemble(binary, {name for name, _ in samples}))
    places = Counter(place_of(listings[name], offset) for name, offset in samples)
    places[Place.OUTSIDE] = len(lines) - len(samples)
    return places


def disassemble(binary: Path, names: set[str]) -> Iterator[tuple[str, list[Instruction]]]:
    request = binary.with_name(f"{binary.name}.functions")
    request.write_text("".join(f"--disassemble-symbols={name}\n" for name in names))
    text = output_of(["llvm-objdump-22", "--no-show-raw-insn", "--show-all-symbols", f"@{request}", binary])
    for function in text.split("\n\n"):
        found = [it for it in map(INSTRUCTION.fullmatch, function.splitlines()) if it]
        listing = [Instruction(int(it[1], 16) - int(found[0][1], 16), it[2], it[3]) for it in found]
        yield from ((name, listing) for name in LABEL.findall(function))


def place_of(listing: list[Instruction], offset: int) -> Place:
    """A timer names the instruction after the one that the processor was waiting for."""
    index = bisect.bisect_left(listing, offset, key=lambda instruction: instruction.offset) - 1
    if index < 0 or listing[index].is_transfer():
        return Place.TRANSFER
    if index == 0:
        return Place.ENTRY
    if listing[index - 1].is_transfer():
        return Place.AFTER_TRANSFER
    if listing[index].mnemonic.startswith(("push", "pop")):
        return Place.SAVE
    uses_memory = "(" in listing[index].operands and not listing[index].mnemonic.startswith(("lea", "nop"))
    return Place.MEMORY if uses_memory else Place.OTHER
