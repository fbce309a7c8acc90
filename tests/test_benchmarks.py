"""The benchmark harness, at its small size and without the peers."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent

# The harness finds suites by module, so a copy of it can be given a suite of rivals that misbehave.
RIVALS = """
import time
from benchmarks.engines import LOOP, start_nothing
from benchmarks.model import Engine, Suite, Workload

SUITE = Suite(
    "Rivals that misbehave.",
    [
        Workload("slow", [], {"loop": lambda: 1, "rival": lambda: time.sleep(60)}, limit=1),
        Workload("wrong", [], {"loop": lambda: {"a": 1}, "rival": lambda: {"a": 2}}),
        Workload("broken", [], {"loop": lambda: 1, "rival": lambda: 1 / 0}),
        Workload("rounded", [], {"loop": lambda: [0.3], "rival": lambda: [0.1 + 0.2]}),
    ],
    subject=LOOP,
    peers=[Engine("rival", "rival", start_nothing, blocking=True)],
)
"""


def bench(folder, *arguments, cwd=ROOT):
    common = [
        "--size=small",
        "--repeats=1",
        "--workers=2",
        "--no-chart",
        f"--out={folder}",
        f"--data={folder}",
    ]
    command = [sys.executable, "-m", "benchmarks", *common, *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


def test_core_workloads_agree_with_a_plain_loop(tmp_path):
    finished = bench(tmp_path, "core", "--engines=aiordd,loop")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Not run: pyspark, dask." in finished.stdout
    document = json.loads((tmp_path / "core-small.json").read_text())
    assert document["geometric_means"]["loop"]["of"] == 8
    for row in document["workloads"]:
        ours, loop = row["engines"]["aiordd"], row["engines"]["loop"]
        assert row["ratios"]["loop"]["times"] == pytest.approx(loop["value"] / ours["value"])
        assert ours["figures"]["tree MiB"] > ours["figures"]["driver MiB"] > 0


def test_table_workloads_agree_with_duckdb(tmp_path):
    finished = bench(tmp_path, "tables", "--engines=aiordd,duckdb")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert json.loads((tmp_path / "tables-small.json").read_text())["geometric_means"]["duckdb"]["of"] == 3


def test_window_counts_agree_with_a_plain_loop(tmp_path):
    finished = bench(tmp_path, "windows", "--engines=aiordd,loop", "--workloads=json_counts,many_windows")
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert json.loads((tmp_path / "windows-small.json").read_text())["geometric_means"]["loop"]["of"] == 1


def test_slow_wrong_and_broken_rivals_are_reported(tmp_path):
    copy = tmp_path / "benchmarks"
    shutil.copytree(
        ROOT / "benchmarks", copy, ignore=shutil.ignore_patterns(".data", "results", "__pycache__")
    )
    (copy / "suites" / "core.py").write_text(RIVALS)
    finished = bench(tmp_path, cwd=tmp_path)
    assert finished.returncode == 1
    assert "over 1 s" in finished.stdout
    assert "ZeroDivisionError" in finished.stdout
    rows = json.loads((tmp_path / "core-small.json").read_text())["workloads"]
    assert [row["engines"]["rival"]["state"] for row in rows] == ["over", "wrong", "failed", "ok"]
    assert [row["ratios"].get("faster peer", {}).get("at_least") for row in rows] == [True, None, None, False]


def test_every_suite_loads(tmp_path):
    listed = bench(tmp_path, "all", "--list")
    assert listed.returncode == 0, listed.stderr
    assert "shuffle_1gb" in listed.stdout


def test_an_unknown_workload_is_refused_with_the_choices(tmp_path):
    refused = bench(tmp_path, "--workloads=wordcount")
    assert refused.returncode == 2
    assert "unknown workload wordcount; choose from word_count" in refused.stderr
