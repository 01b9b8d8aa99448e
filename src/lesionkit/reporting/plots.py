"""Plots as inline SVG. Titles, axis labels and legends are HTML, so no user text reaches Matplotlib or needs a font."""

import re
from io import StringIO
from itertools import cycle

from markupsafe import Markup

from lesionkit.tasks.types import Plot, Series

_COLORS = ("#0b5fa5", "#e08a00", "#00916e", "#cc79a7", "#d1341f", "#56b4e9", "#5b3a94", "#7f5233", "#9aa31a", "#1b2430")
_FIXED_COLORS = {"baseline": "#7a8594", "faint": "#c9d0d9", "bars": "#c9d0d9"}
_LINE_STYLES = {"line": ("-", 1.5), "points": (".-", 1.5), "baseline": ("--", 1), "faint": ("-", 0.6)}  # format, width
# The style sheet and the group ids would apply to the whole page, and the page scales the plot.
_STANDALONE_MARKUP = re.compile(r'\A.*?(?=<svg)|<style.*?</style>|(?<=<g) id=".*?"| \w+="[\d.]+pt"', re.DOTALL)


def assign_colors(plot: Plot) -> list[tuple[Series, str]]:
    """Pair each series of `plot` with its color, for the plot and its legend."""
    colors = cycle(_COLORS)
    return [(series, _FIXED_COLORS.get(series.style) or next(colors)) for series in plot.series]


def render_svg(plot: Plot) -> Markup:
    """Return the axes and series of `plot` as an `<svg>` element, independent of the user's Matplotlib settings."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(matplotlib.rcParamsDefault):
        matplotlib.rc("svg", fonttype="none", hashsalt=plot.title)  # deterministic ids that differ between plots
        matplotlib.rc("axes", autolimit_mode="round_numbers")
        figure = Figure((3.2, 2.7), frameon=False)
        axes = figure.add_axes((0.13, 0.08, 0.83, 0.88), frameon=False, axisbelow=True, xmargin=0, ymargin=0)
        for series, color in assign_colors(plot):
            if series.style == "bars":
                axes.vlines(series.x, 0, series.y, color, linewidth=5, clip_on=False)
            else:
                line_format, width = _LINE_STYLES[series.style]
                axes.plot(series.x, series.y, line_format, color=color, linewidth=width, clip_on=False)
        axes.locator_params(nbins=5)
        if plot.has_unit_axes:
            axes.set(xlim=(0, 1), ylim=(0, 1))
        elif all(float(x).is_integer() for series in plot.series for x in series.x):
            axes.locator_params("x", integer=True, min_n_ticks=1)
        axes.tick_params(bottom=False, left=False, pad=3, labelsize=9, labelcolor="#566170")
        axes.grid(color="#e6eaef", clip_on=False)
        figure.savefig(file := StringIO(), format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return Markup(_STANDALONE_MARKUP.sub("", file.getvalue()))
