"""Speeds as bars, each as a multiple of one server's."""

import re

_COLOURS = ["#1f6feb", "#8c959f", "#d4a72c", "#2da44e", "#8250df"]


def draw(rows, baseline, title, path):
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(name for speeds in rows.values() for name in speeds))
    axes = (figure := Figure(figsize=(12, 3.6), layout="constrained")).subplots()
    width = 0.84 / len(names)
    for number, (name, colour) in enumerate(zip(names, _COLOURS, strict=False)):
        bars = [
            (place + width * (number - (len(speeds) - 1) / 2), speeds[name] / speeds[baseline])
            for place, speeds in enumerate(rows.values())
            if name in speeds
        ]
        drawn = axes.bar(*zip(*bars, strict=True), width=0.93 * width, label=name, color=colour)
        axes.bar_label(drawn, fmt="%.1f", fontsize=8)
    axes.set_xticks(
        range(len(rows)), [re.sub(", | (?=after)", "\n", label) for label in rows], fontsize=8
    )
    axes.set(title=title, ylabel=f"Times the speed of {baseline}")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=len(names))
    figure.savefig(path, dpi=100)
