"""Draw the rates among the figures on standard input, each beside its peer's, in the named SVG file."""

import json
import sys
from statistics import median

from matplotlib import pyplot

figures = [
    each for each in json.load(sys.stdin) if each["unit"] in ("checks/s", "wakes/s") and each["baseline"]
]
# A peer without its indexes would be a bar too short to see.
figures = [each for each in figures if "index" not in each["name"]]
pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "wakegate"})
_, axes = pyplot.subplots(figsize=(8, 1 + 0.5 * len(figures)), layout="constrained")
peers = " or ".join(sorted({each["baseline_name"] for each in figures}))
for key, label, colour, shift in (
    ("samples", "wakegate", "#2563eb", -0.2),
    ("baseline", peers, "#9ca3af", 0.2),
):
    places = [place + shift for place in range(len(figures))]
    bars = axes.barh(places, [median(each[key]) for each in figures], 0.38, color=colour, label=label)
    axes.bar_label(bars, fmt="{:,.0f}", padding=3, fontsize=8)
axes.set_yticks(range(len(figures)), [each["name"] for each in figures])
axes.set_xlabel("checks or wakes a second (median)")
axes.margins(x=0.1)
axes.invert_yaxis()
axes.spines[["top", "right"]].set_visible(False)
axes.legend(frameon=False, loc="lower right")
pyplot.savefig(sys.argv[1], metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
