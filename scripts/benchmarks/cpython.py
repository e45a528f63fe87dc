"""Fails unless CPython passes its own tests when it is shuffled and when it is instrumented"""

import os
import re
import sys
from collections.abc import Iterator

from .common import Bench, Failed, Program, output_of, table
from .libraries import SHUFFLE

# Those of the interpreter and its built-in modules that take seconds, and need no network or terminal.
MODULES = """
abc array ast asyncgen augassign baseexception bigaddrspace binascii binop bisect bool builtin bytes call class cmath code
codeccallbacks codecs collections compare compile complex contains context copy coroutines csv decorators deque descr
dict dictviews dis dynamic enumerate except_star exception_group exceptions faulthandler fcntl fileio float fork1 format
fractions frame fstring funcattrs functools gc generators genexps grammar hash heapq index int isinstance iter itertools
json list listcomps locale long marshal math memoryio memoryview module opcodes operator ordered_dict patma peepholer
pickle posix pow property pyexpat raise random range re richcmp scope set slice sort string struct super symtable syntax
sys_setprofile sys_settrace thread threading_local time tuple types ucn unicode unpack wait4 warnings with yield_from zlib
"""


def run(bench: Bench) -> None:
    """CPYTHON_TESTS takes the place of the selection; if it is empty, the whole suite runs."""
    tests = os.environ.get("CPYTHON_TESTS", " ".join(f"test_{name}" for name in MODULES.split())).split()
    program, regressions = Program(bench, "python", "x86_64"), []

    def rows() -> Iterator[list[str]]:
        for options in (SHUFFLE, [f"instrument={program.path('counts')}"]):
            program.link("tested", *options, "verify")
            passed, failed = outcome(program, "tested", tests)
            program.plain()
            excused = outcome(program, "plain", failed)[1] if failed else []
            broken = [test for test in failed if test not in excused]
            regressions.extend(broken)
            yield [options[0].split("=")[0], str(passed), " ".join(excused), " ".join(broken)]

    table("CPython's tests", ["Option", "Modules that pass", "Fail in the plain link too", "Broken"], rows())
    if regressions:
        sys.exit("bench: a rewritten CPython fails its tests")


def outcome(program: Program, label: str, tests: list[str]) -> tuple[int, list[str]]:
    """How many modules pass, and those that do not. Each runs in a process of its own."""
    run = ["env", "PYTHONHOME=/usr", str(program.path(label)), "-m", "test", "-j1", "--timeout=300", *tests]
    log = output_of(["sh", "-c", '"$@"; true', "sh", *run])
    results = re.findall(r"^\S+ load avg: \S+ \[ *\d+/\d+(?:/\d+)?\] (\S+) (\S+)", log, re.MULTILINE)
    if len(results) < max(1, len(tests)):
        raise Failed(run, 1, log)
    failed = [test for test, result in results if result not in ("passed", "skipped")]
    return sum(result == "passed" for _, result in results), failed
