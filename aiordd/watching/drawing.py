"""Draws stages as a graph in SVG, for notebooks and the dashboard. ElementTree keeps users' text as text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from aiordd.watching.describing import shortened
from aiordd.watching.info import StageInfo, StepInfo, line_of
from aiordd.watching.plan_text import counted

COLOURS = ["#3b7dd8", "#1f9d8a", "#9467d6", "#d9822b", "#c9558f", "#6b9a2f"]

MOST_STAGES = 40
_MOST_STEPS = 9
_WIDTH, _GAP, _HEADER, _ROW, _MARGIN = 344, 40, 34, 20, 10
_CHARACTERS, _LINE_CHARACTERS = 48, 22
_GREY, _RED = "#8a919c", "#dc4349"


class _Box(NamedTuple):
    column: int
    y: int
    height: int

    @property
    def x(self) -> int:
        return 1 + self.column * (_WIDTH + _GAP)


def colour_of(number: int) -> str:
    return COLOURS[(number - 1) % len(COLOURS)]


def stage_graph(stages: Sequence[StageInfo], *, of_job: bool, first: int | None = None) -> str:
    """Records flow from left to right. It draws `MOST_STAGES` from the index `first`, or else the last."""
    svg = Element("svg", {"role": "img", "font-family": "ui-monospace, monospace", "font-size": "11"})
    SubElement(svg, "title").text = "Stage graph"
    boxes: dict[int, _Box] = {}
    first = max(len(stages) - MOST_STAGES, 0) if first is None else first
    shown = stages[first : first + MOST_STAGES]
    if is_part := len(shown) < len(stages):
        note = f"Stages {first + 1:,} to {first + len(shown):,} of {len(stages):,}"
        _add(svg, "text", note, x=1, y=12, fill="currentColor")
    bottoms: defaultdict[int, int] = defaultdict(lambda: 1 + _ROW * is_part)
    columns = _columns(shown)
    for number, stage in enumerate(shown, first + 1):
        parents, column = [boxes[parent] for parent in stage.parents if parent in boxes], columns[stage.id]
        steps = shortened(stage.steps, _MOST_STEPS)
        box = boxes[stage.id] = _Box(column, bottoms[column], _HEADER + len(steps) * _ROW + _MARGIN)
        bottoms[column] += box.height + 2 * _MARGIN
        for parent in parents:
            _draw_arrow(svg, parent, box)
        _draw_stage(svg, box, number, stage, of_job)
        for row, step in enumerate(steps):
            _draw_step(svg, box.x, box.y + _HEADER + row * _ROW + 16, step)
    svg.set("width", str(max((box.x + _WIDTH + 1 for box in boxes.values()), default=0)))
    svg.set("height", str(max((box.y + box.height + 1 for box in boxes.values()), default=0)))
    return tostring(svg, encoding="unicode")


def _columns(stages: Sequence[StageInfo]) -> dict[int, int]:
    """A stage stands just before its first reader, since an arrow behind a box seems to end there."""
    columns: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for stage in stages:
        parents = [parent for parent in stage.parents if parent in columns]
        columns[stage.id] = max((columns[parent] + 1 for parent in parents), default=0)
        for parent in parents:
            readers[parent].append(stage.id)
    for stage in reversed(stages):
        if stage.id in readers:
            columns[stage.id] = min(columns[reader] for reader in readers[stage.id]) - 1
    return columns


def _add(parent: Element, tag: str, text: str | None = None, **attributes: object) -> Element:
    element = SubElement(parent, tag, {name.replace("_", "-"): str(v) for name, v in attributes.items()})
    element.text = text
    return element


def _draw_arrow(svg: Element, source: _Box, target: _Box) -> None:
    x1, y1, x2, y2 = source.x + _WIDTH, source.y + _HEADER // 2, target.x, target.y + _HEADER // 2
    bend = x2 - _GAP // 2
    path = f"M{x1} {y1}H{x2 - _GAP}C{bend} {y1} {bend} {y2} {x2 - 6} {y2}h5m-5 -4l5 4l-5 4"
    # First, so that an arrow which skips a column passes behind it.
    svg.insert(1, Element("path", {"d": path, "fill": "none", "stroke": _GREY, "stroke-width": "1.5"}))


def _draw_stage(svg: Element, box: _Box, number: int, stage: StageInfo, of_job: bool) -> None:
    idle = stage.state in ("reused", "skipped")
    colour = _GREY if idle else _RED if stage.state == "failed" else colour_of(number)
    frame = {"x": box.x, "y": box.y, "width": _WIDTH, "height": box.height, "rx": 6}
    _add(svg, "rect", None, **frame, fill="var(--card, var(--jp-layout-color0, transparent))")
    _add(svg, "rect", None, **frame, fill=colour, fill_opacity=0.07, stroke=colour, stroke_dasharray=4 * idle)
    heading = f"Stage {number} · {stage.kind}"
    _add(svg, "text", heading, x=box.x + _MARGIN, y=box.y + 20, fill=colour, font_weight="bold")
    if stage.partitions is None:
        return
    status = f"{stage.finished:,}/{stage.partitions:,} "
    status += stage.state if stage.state in ("succeeded", "reused") else f"done, {stage.state}"
    status = status if of_job or idle else counted(stage.partitions, "partition")
    _add(
        svg, "text", status, x=box.x + _WIDTH - _MARGIN, y=box.y + 20, fill="currentColor", text_anchor="end"
    )
    bar = {"x": box.x + _MARGIN, "y": box.y + _HEADER - 6, "height": 3, "fill": colour}
    length = _WIDTH - 2 * _MARGIN
    _add(svg, "rect", None, **bar, width=length, fill_opacity=0.2)
    _add(svg, "rect", None, **bar, width=round(length * stage.progress))


def _draw_step(svg: Element, x: int, y: int, step: StepInfo) -> None:
    line = line_of(step.origin)
    line = line if len(line) <= _LINE_CHARACTERS else "…" + line[1 - _LINE_CHARACTERS :]
    place = "columns" if step.on_columns else "" if step.on == "workers" else step.on
    note = f"{place} {line}".strip()
    call, room = str(step), _CHARACTERS - len(note) - 1
    shown = call if len(call) <= room else call[: room - 1] + "…"
    _add(_add(svg, "text", shown, x=x + _MARGIN, y=y, fill="currentColor"), "title", call)
    _add(svg, "text", note, x=x + _WIDTH - _MARGIN, y=y, fill=_GREY, text_anchor="end")
