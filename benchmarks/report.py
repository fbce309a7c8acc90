"""A finished suite as a JSON document, and that document as Markdown."""

import os
import platform
import statistics
from contextlib import suppress
from importlib import metadata

import psutil

PACKAGES = ["aiordd", "pyspark", "dask", "duckdb", "pyarrow", "streamable", "ray", "bytewax"]
FASTER_PEER = "faster peer"


def machine():
    versions = {"Python": platform.python_version()}
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    memory = psutil.virtual_memory().total / 2**30
    return {
        "hardware": f"{os.cpu_count()} cores ({platform.machine()}), {memory:.0f} GiB, {platform.system()}",
        "versions": versions,
    }


def describe(workload, result):
    """One engine's entry for one workload."""
    entry = {"state": result.state, "runs": result.runs}
    if result.state == "ok":
        best = result.best(workload.compare)
        return entry | {"value": best[workload.compare], "figures": best}
    if result.state == "over":
        return entry | {"limit": result.limit}
    return entry | {"reason": result.reason}


def ratio(subject, rivals, figure):
    """The best rival's value over the subject's. A rival that was stopped gives a lower bound."""
    values = [(rival["value"], False) for rival in rivals if rival["state"] == "ok"]
    if figure == "seconds":
        values += [(rival["limit"], True) for rival in rivals if rival["state"] == "over"]
    if not values or subject is None or subject["state"] != "ok":
        return None
    value, at_least = min(values)
    return {"times": value / subject["value"], "at_least": at_least}


def document(run, command):
    suite = run.suite
    rivals = {FASTER_PEER: [peer.name for peer in suite.peers if peer in run.engines]}
    rivals |= {engine.name: [engine.name] for engine in suite.references if engine in run.engines}
    rows = []
    for workload in run.workloads:
        entries = {name: describe(workload, result) for name, result in run.results[workload.name].items()}
        ratios = {
            label: ratio(entries.get(suite.subject.name), [entries[name] for name in names], workload.compare)
            for label, names in rivals.items()
        }
        rows.append(
            {
                "name": workload.name,
                "about": workload.about,
                "compare": workload.compare,
                "engines": entries,
                "ratios": {label: found for label, found in ratios.items() if found},
            }
        )
    means = {}
    timings = [row for row in rows if row["compare"] == "seconds"]
    for label in rivals:
        if found := [row["ratios"][label] for row in timings if label in row["ratios"]]:
            means[label] = {
                "times": statistics.geometric_mean(each["times"] for each in found),
                "at_least": any(each["at_least"] for each in found),
                "of": len(found),
            }
    return {
        "title": run.title,
        "about": suite.about,
        "command": command,
        "workers": run.options.workers,
        **machine(),
        "subject": suite.subject.name,
        "engines": [engine.name for engine in run.engines],
        "left_out": [engine.name for engine in suite.engines if engine not in run.engines],
        "workloads": rows,
        "geometric_means": means,
        "faults": run.faults,
    }


def number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def cell(entry, figure):
    match entry["state"]:
        case "ok" if figure != "seconds":
            return f"{number(entry['value'])} {figure.split()[-1]}"
        case "ok":
            return (
                f"{number(entry['value'])} s" if entry["value"] >= 1 else f"{number(entry['value'] * 1e3)} ms"
            )
        case "over":
            return f"over {entry['limit']:g} s"
        case "absent":
            return entry["reason"]
    return entry["state"].upper()


def times(found):
    return f"{'over ' if found['at_least'] else ''}{number(found['times'])}x" if found else ""


def table(header, rows, text_columns):
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows])


def summary(document):
    engines, means = document["engines"], document["geometric_means"]
    labels = list(dict.fromkeys(label for row in document["workloads"] for label in row["ratios"]))
    labels.sort(key=lambda label: label != FASTER_PEER)
    rows = [
        [
            row["name"] + (f": {row['about']}" if row["about"] else ""),
            *(cell(row["engines"][engine], row["compare"]) for engine in engines),
            *(times(row["ratios"].get(label)) for label in labels),
        ]
        for row in document["workloads"]
    ]
    if means:
        overall = [
            f"**{times(means[label])}** (of {means[label]['of']})" if label in means else ""
            for label in labels
        ]
        rows.append(["**geometric mean of the times**", *[""] * len(engines), *overall])
    versions = ", ".join(f"{name} {version}" for name, version in document["versions"].items())
    notes = [
        f"`{document['command']}` with {document['workers']} workers on {document['hardware']}; {versions}.",
        f"Each cell is the best run. A ratio above 1 is in favour of {document['subject']}.",
    ]
    if document["left_out"]:
        notes.append(f"Not run: {', '.join(document['left_out'])}.")
    return "\n\n".join(
        [
            f"## {document['title']}",
            document["about"],
            table(["workload", *engines, *(f"vs {label}" for label in labels)], rows, 1),
            " ".join(notes),
            *(f"- **Fault:** {fault}" for fault in document["faults"]),
        ]
    )


def details(document):
    finished = [
        (row["name"], engine, {"runs": len(entry["runs"])} | entry["figures"])
        for row in document["workloads"]
        for engine, entry in row["engines"].items()
        if entry["state"] == "ok"
    ]
    columns = list(dict.fromkeys(column for *_, figures in finished for column in figures))
    rows = [
        [name, engine, *(number(figures[column]) if column in figures else "" for column in columns)]
        for name, engine, figures in finished
    ]
    return table(["workload", "engine", *columns], rows, 2)
