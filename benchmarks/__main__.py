"""Run benchmark suites beside the peers, check that the answers agree, and report."""

import argparse
import compileall
import json
import os
import shlex
import sys
import time
from pathlib import Path

from benchmarks import chart, report, suites
from benchmarks.model import SIZES
from benchmarks.runner import SuiteRun

HERE = Path(__file__).parent


def positive(kind):
    def number(text):
        if kind(text) <= 0:
            raise argparse.ArgumentTypeError(f"must be above 0, not {text}")
        return kind(text)

    return number


def names(text):
    return text.split(",")


def absolute(text):
    return Path(text).absolute()


def parse():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    add = parser.add_argument
    add("suites", nargs="*", default=["core"], help=f"{', '.join(suites.MODULES)} or all (default: core)")
    add(
        "--size", type=names, default=["usual"], help="small (1/100), usual (default), large (10x); or a list"
    )
    add("--workloads", type=names, metavar="A,B", help="run only these")
    add("--engines", type=names, metavar="A,B", help="run only these")
    add("--repeats", type=positive(int), metavar="N", help="timed runs of each (default: the suite's)")
    add("--limit", type=positive(float), metavar="S", help='stop a run after S seconds and report "over S s"')
    add("--cutoff", type=positive(float), metavar="X", help="also stop a peer at X times another peer's time")
    add("--cold", action="store_true", help="time each run from the start of a new process")
    add("--workers", type=positive(int), default=cores, metavar="N", help="default: the usable cores")
    add("--out", type=absolute, default=HERE / "results", help="folder for tables, JSON, charts and logs")
    add("--data", type=absolute, default=HERE / ".data", help="folder that caches the generated data")
    add("--no-chart", action="store_true", help="draw no chart, and so need no matplotlib")
    add("--list", action="store_true", help="list the workloads and engines of the suites, and run nothing")
    options = parser.parse_args()

    def check(kind, given, known):
        if unknown := [name for name in given or () if name not in known]:
            parser.error(
                f"unknown {kind} {', '.join(unknown)}; choose from {', '.join(dict.fromkeys(known))}"
            )

    check("suite", options.suites, [*suites.MODULES, "all"])
    chosen = {
        name: suites.load(name) for name in (suites.MODULES if "all" in options.suites else options.suites)
    }
    check("size", options.size, SIZES)
    check("engine", options.engines, [engine.name for suite in chosen.values() for engine in suite.engines])
    check("workload", options.workloads, [each.name for suite in chosen.values() for each in suite.workloads])
    return chosen, options


def announce(workload, engine, result):
    outcome = report.cell(report.describe(workload, result), workload.compare)
    reason = result.reason.partition("\n")[0][:300] if result.state in ("failed", "wrong") else ""
    print(f"{engine.name:<16}{workload.name:<40}{outcome:>12}  {reason}", file=sys.stderr, flush=True)


def publish(run):
    document = report.document(run, shlex.join(["python", "-m", "benchmarks", *sys.argv[1:]]))
    stem = run.options.out / run.title
    summary = report.summary(document)
    stem.with_suffix(".json").write_text(json.dumps(document, indent=1) + "\n")
    stem.with_suffix(".md").write_text(f"{summary}\n\n{report.details(document)}\n")
    print(f"\n{summary}\n\nMemory and loop lag: {stem}.md\n", flush=True)
    if not run.options.no_chart:
        chart.draw(document, [stem.with_suffix(".svg"), stem.with_suffix(".png")])


def main():
    chosen, options = parse()
    if options.list:
        for name, suite in chosen.items():
            print(f"{name} ({', '.join(engine.name for engine in suite.engines)}): {suite.about}")
            print(*(f"  {workload.name:<40}{workload.about}" for workload in suite.workloads), sep="\n")
        return 0
    options.out.mkdir(parents=True, exist_ok=True)
    # An installed package has its bytecode, as the peers do.
    compileall.compile_dir(HERE.parent / "aiordd", quiet=2)
    faults = []
    for name, suite in chosen.items():
        for size in options.size:
            run = SuiteRun(name, suite, size, options, announce)
            if run.workloads and run.engines:
                started = time.monotonic()
                run.run()
                publish(run)
                print(f"{run.title} took {time.monotonic() - started:.0f} s", file=sys.stderr)
                faults += run.faults
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
