"""A suite's JSON document as a bar chart."""

from itertools import cycle

from benchmarks import report

SUBJECT_COLOUR = "#0b6e99"
RIVAL_COLOURS = ["#e08a3c", "#8d6cab", "#9aa5ad", "#5b9e6f", "#c7566b", "#b5a642"]


def draw(document, paths):
    """Bars are scaled within each workload, since workloads differ by orders of magnitude."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    rivals = [engine for engine in document["engines"] if engine != document["subject"]]
    colours = {document["subject"]: SUBJECT_COLOUR} | dict(zip(rivals, cycle(RIVAL_COLOURS)))
    bars, ticks, position = [], {}, 0
    for row in document["workloads"]:
        shown = {engine: entry for engine, entry in row["engines"].items() if entry["state"] != "absent"}
        values = {engine: entry.get("value", entry.get("limit", 0)) for engine, entry in shown.items()}
        longest = max(values.values(), default=0) or 1
        ticks[position + (len(shown) - 1) / 2] = row["name"]
        for engine, entry in shown.items():
            bars.append((position, values[engine] / longest, engine, report.cell(entry, row["compare"])))
            position += 1
        position += 1

    figure = Figure(figsize=(8, 1.2 + 0.17 * position), layout="constrained")
    axes = figure.subplots()
    for place, length, engine, label in bars:
        axes.bar_label(axes.barh(place, length, 0.9, color=colours[engine]), [label], padding=3, fontsize=8)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xticks=[], xlim=(0, 1.12), ylim=(position - 1, -1))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    axes.set_title(f"{document['title']}: shorter is better. {document['hardware']}", loc="left", fontsize=10)
    legend = [Patch(color=colours[engine], label=engine) for engine in document["engines"]]
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    for path in paths:
        figure.savefig(path, dpi=130)
