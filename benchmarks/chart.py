"""Draws throughput.py's report: python benchmarks/chart.py REPORT.json CHART.svg"""

import argparse
import json
from html import escape
from pathlib import Path

from table import caption, fastest_peer

# Mid-tones on no background: an image can't tell whether the page around it is light or dark.
_INK, _ACCENT = "#737c87", "#2f7de1"
_BARS = {
    "ours": f'fill="{_ACCENT}"',
    "peer": f'fill="{_INK}" fill-opacity="0.6"',
    "alone": f'fill="{_INK}" fill-opacity="0.3"',
    "limit": f'fill="none" stroke="{_INK}" stroke-dasharray="3 2"',
}
_FONT = "-apple-system, 'Segoe UI', Helvetica, Arial, sans-serif"
_PANEL_WIDTH, _LABEL_WIDTH, _BAR_WIDTH, _ROW_HEIGHT, _HEADING_HEIGHT = 430, 92, 260, 22, 46


def _text(x, y, words, size=13, colour=_INK, bold=False, anchor="start"):
    weight = "bold" if bold else "normal"
    return (
        f'<text x="{x:.1f}" y="{y}" font-size="{size}" fill="{colour}" '
        f'font-weight="{weight}" text-anchor="{anchor}">{escape(words)}</text>'
    )


def _verdict(workload):
    ratios, parts = workload["samestep_over"], []
    if over := ratios.get(fastest_peer(workload)):
        parts.append(f"{over['of_medians']:.2f}× the fastest distributed peer")
    rates = {name: row["samples_per_s"] for name, row in workload["contestants"].items()}
    if over and "lanes" in rates:
        parts.append(f"{rates['lanes'] / rates[fastest_peer(workload)]:.2f}× with 8 lanes")
    return ", ".join(parts)


def _rows(workload):
    return [row for row in workload["contestants"].values() if row["kind"] in _BARS]


def _panel(name, workload):
    rows = _rows(workload)
    scale = _BAR_WIDTH / max(max(row["rounds"]) for row in rows)
    yield _text(0, 14, f"{name}: {workload['title']}", 14, bold=True)
    yield _text(0, 33, _verdict(workload), colour=_ACCENT)
    for index, row in enumerate(rows):
        y = _HEADING_HEIGHT + index * _ROW_HEIGHT
        style = {"colour": _ACCENT, "bold": True} if row["kind"] == "ours" else {}
        low, high = (_LABEL_WIDTH + scale * end(row["rounds"]) for end in (min, max))
        yield _text(_LABEL_WIDTH - 8, y + 12, row["title"], anchor="end", **style)
        yield (
            f'<rect x="{_LABEL_WIDTH}" y="{y}" width="{scale * row["samples_per_s"]:.1f}" '
            f'height="16" rx="2" {_BARS[row["kind"]]}/>'
        )
        yield (
            f'<path d="M{low:.1f} {y + 5}v6m0 -3H{high:.1f}m0 -3v6" fill="none" '
            f'stroke="{_INK}" stroke-width="1.2"/>'
        )
        if row["kind"] == "ours":  # grey doesn't show on the accent
            end = _LABEL_WIDTH + scale * row["samples_per_s"]
            yield f'<path d="M{low:.1f} {y + 5}v6m0 -3H{end:.1f}" fill="none" stroke="#fff"/>'
        yield _text(high + 7, y + 12, f"{row['samples_per_s']:,.0f}", **style)


def draw(report):
    workloads = report["workloads"]
    bars = max(len(_rows(each)) for each in workloads.values())
    panel_height = _HEADING_HEIGHT + bars * _ROW_HEIGHT + 18
    width, height = 2 * _PANEL_WIDTH + 16, -(-len(workloads) // 2) * panel_height + 76
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="{_FONT}" role="img">',
        f"<title>{escape(caption(report))}</title>",
        _text(8, 20, caption(report), 16, bold=True),
    ]
    for index, each in enumerate(workloads.items()):
        x, y = 8 + index % 2 * _PANEL_WIDTH, 40 + index // 2 * panel_height
        lines += [f'<g transform="translate({x} {y})">', *_panel(*each), "</g>"]
    notes = (
        "Longer is faster. Whiskers span the rounds. "
        "samestep has 2 lanes, unless it says 8. A limit is forward and backward alone.",
        f"{report['hardware']}, torch {report['versions']['torch']}.",
    )
    lines += [_text(8, height - 26 + 17 * i, note, 12) for i, note in enumerate(notes)]
    return "\n".join([*lines, "</svg>\n"])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    options.chart.write_text(draw(json.loads(options.report.read_text())))


if __name__ == "__main__":
    main()
