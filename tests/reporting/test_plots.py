import math
import re
from xml.etree import ElementTree

import matplotlib
import pytest

from lesionkit.reporting.plots import assign_colors, render_svg
from lesionkit.tasks.types import Plot, Series

CURVE = Plot("Title", "x", "y", [Series([0, 0.5, 1], [0, 0.8, 1], "a", "points")])


def read_ticks(x, y):
    """Return the x and y tick labels of a plot with automatic limits."""
    svg = ElementTree.fromstring(render_svg(Plot("", "", "", [Series(x, y)], has_unit_axes=False)))
    texts = list(svg.iterfind(".//{*}text"))
    return [[t.text.replace("−", "-") for t in texts if anchor in t.get("style")] for anchor in ("middle", "end")]


def read_path(svg, color):
    """Return the commands of the line in `color`, as (letter, x, y)."""
    path = next(p for p in ElementTree.fromstring(svg).iterfind(".//{*}path") if color in p.get("style"))
    return [(letter, float(x), float(y)) for letter, x, y in re.findall(r"([ML]) (\S+) (\S+)", path.get("d"))]


@pytest.mark.parametrize("epoch_count", [1, 2, 3, 12, 300])
def test_epoch_ticks_are_few_integers_that_span_the_epochs(epoch_count):
    labels, _ = read_ticks([float(epoch) for epoch in range(1, epoch_count + 1)], [0.5] * epoch_count)
    ticks = list(map(int, labels))
    assert len(ticks) <= 8 and ticks[0] <= 1 and ticks[-1] >= epoch_count


@pytest.mark.parametrize("values", [[0.5], [0, 0], [0.61, math.nan, 0.74], [-2500, 90000], [2, math.inf], [math.nan]])
def test_value_ticks_are_few_and_span_the_finite_values(values):
    ticks = list(map(float, read_ticks(range(len(values)), values)[1]))
    assert 2 <= len(ticks) <= 10 and ticks == sorted(set(ticks))
    assert all(ticks[0] <= value <= ticks[-1] for value in values if math.isfinite(value))


def test_line_rises_from_the_bottom_left_and_skips_nan():
    plot = Plot("", "", "", [Series([0, 0.2, 0.5, 0.8, 1], [0, 0.2, math.nan, 0.8, 1])])
    commands = read_path(render_svg(plot), assign_colors(plot)[0][1])
    letters, x, y = zip(*commands, strict=True)
    assert letters == ("M", "L", "M", "L") and list(x) == sorted(x) and list(y) == sorted(y, reverse=True)


def test_each_series_is_drawn_in_its_distinct_legend_color():
    series = [Series([0, 1], [index / 10] * 2, str(index)) for index in range(10)]
    plot = Plot("", "", "", [Series([0, 1], [0, 1], style="baseline"), *series])
    svg = render_svg(plot)
    heights = [read_path(svg, color)[0][2] for series, color in assign_colors(plot) if series.label]
    assert heights == sorted(set(heights), reverse=True) and len(heights) == 10


def test_render_svg_ignores_and_preserves_the_user_settings():
    expected = render_svg(CURVE)
    settings = {"lines.linewidth": 9, "text.usetex": True, "savefig.bbox": "tight", "figure.autolayout": True}
    with matplotlib.rc_context(settings):
        before = dict(matplotlib.rcParams.copy())
        assert render_svg(CURVE) == expected
        assert dict(matplotlib.rcParams.copy()) == before


@pytest.mark.filterwarnings("error")
def test_render_svg_does_not_typeset_user_text():
    text = r"$\unknown$ 黑色素瘤 <b>"
    svg = render_svg(Plot(text, text, text, [Series([0, 1], [0, 1], text)], text))
    assert "unknown" not in svg and "<b>" not in svg
