"""Runs the example scripts as a user would, and checks their answers."""

import json
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parent.parent / "docs" / "examples"


@pytest.fixture
def run(tmp_path):
    def output(script, lines, *arguments):
        path = tmp_path / "input"
        path.write_text("".join(f"{line}\n" for line in lines))
        command = [sys.executable, "-W", "error", EXAMPLES / script, path, *arguments]
        done = subprocess.run(command, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return [line.split() for line in done.stdout.splitlines()]

    return output


def test_pagerank_solves_its_equations(run):
    links = {"a": "bc", "b": "c", "c": "ae", "d": "c", "e": ""}
    follows = np.array([[page in (targets or links) for targets in links.values()] for page in links])
    exact = np.linalg.solve(np.eye(5) - 0.85 * follows / follows.sum(axis=0), np.full(5, 0.15 / 5))
    rows = run("pagerank.py", ["a b", "", *(f"{page} {to}" for page in links for to in links[page])])
    assert rows[0][1] == "c"
    ranks = {page: float(rank) for rank, page in rows}
    assert ranks == pytest.approx(dict(zip(links, exact, strict=True)), abs=1e-4)


def test_kmeans_finds_the_means_of_separate_clusters(run):
    rng = np.random.default_rng(1)
    clusters = [rng.normal(centre, 1, (200, 2)) for centre in [(-20, 0), (0, 15), (20, 0)]]
    rows = run("kmeans.py", [f"{x} {y}" for x, y in rng.permutation(np.vstack(clusters))], "3")
    assert np.array(rows, float) == pytest.approx(np.mean(clusters, axis=1), abs=1e-3)


def test_sessionise_cuts_at_half_an_hour_of_silence(run):
    times = {"ann": ["09:00", "09:30", "09:45", "10:16"], "bob": ["09:10"], "cy": ["09:11", "09:11"]}
    lines = [json.dumps({"user": user, "time": f"2027-01-04T{t}Z"}) for user in times for t in times[user]]
    random.Random(1).shuffle(lines)
    assert sorted(run("sessionise.py", lines)) == [
        ["ann", "2027-01-04T09:00:00+00:00", "0:45:00", "3"],
        ["ann", "2027-01-04T10:16:00+00:00", "0:00:00", "1"],
        ["bob", "2027-01-04T09:10:00+00:00", "0:00:00", "1"],
        ["cy", "2027-01-04T09:11:00+00:00", "0:00:00", "2"],
    ]


def test_the_data_lake_gains_a_day():
    command = [sys.executable, "-W", "error", EXAMPLES / "data_lake.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    count, countries, _, *days = [line.split() for line in done.stdout.splitlines()]
    assert (count[0], countries[1:]) == ("600", ["DK", "NO", "SE"])
    assert days == [
        *([f"2027-01-0{day}", "0.0", "9900.0", "4950.0"] for day in (1, 2, 3)),
        ["2027-01-04", "100.0", "12.5", "3.0"],
    ]
