"""The first workload, stripped and linked without -q, against the gain that a link through hotlink gives"""

from .common import Bench, growth, output_of, stripped, table, weight_optimized
from .production import shares_of_first


def run(bench: Bench) -> None:
    program = bench.headline()
    plain, counts = stripped(program.plain()), program.path("stripped-profile")
    counting, rewritten = program.path("stripped-counting"), program.path("stripped-hotlink")
    if not counts.exists():
        bench.rewrite(plain, counting, f"--instrument={counts}")
        output_of(program.run_command("train", counting))
    reports = [
        program.link("hotlink", f"profile={program.trained_folder()}"),
        bench.rewrite(plain, rewritten, f"--profile={counts}", "--verify"),
    ]
    builds = [stripped(program.path("hotlink")), rewritten]
    ratios = program.race(*builds, baseline=plain)
    columns = [
        ["Linked through hotlink", "Stripped, then rewritten"],
        ratios,
        shares_of_first([1 - float(ratio.split()[0]) for ratio in ratios]),
        [weight_optimized(report) for report in reports],
        [growth(plain, build) for build in builds],
    ]
    header = ["Build", "Run time against plain", "Share of the gain", "Weight optimized", "File growth"]
    table(f"{program}, without relocations or symbols", header, zip(*columns, strict=True))
