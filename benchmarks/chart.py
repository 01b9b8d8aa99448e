"""A bar chart of ratios, as SVG."""

from html import escape

_WIDTH, _LABEL_WIDTH, _LINE_HEIGHT = 720, 210, 20


def render_bar_chart(title, groups):
    """Return the SVG text of a chart. `groups` maps each heading to its bars, `{label: ratio}`."""
    scale = (_WIDTH - _LABEL_WIDTH - 60) / max(ratio for bars in groups.values() for ratio in bars.values())
    elements, y = [f'<text x="10" y="24" font-size="16" font-weight="bold">{escape(title)}</text>'], 30
    for heading, bars in groups.items():
        y += _LINE_HEIGHT + 8
        elements.append(f'<text x="10" y="{y}" font-weight="bold">{escape(heading)}</text>')
        for label, ratio in bars.items():
            y += _LINE_HEIGHT
            elements += [
                f'<text x="{_LABEL_WIDTH - 8}" y="{y}" text-anchor="end">{escape(label)}</text>',
                f'<rect x="{_LABEL_WIDTH}" y="{y - 12}" width="{ratio * scale:.1f}" height="15" fill="#2f6f9f"/>',
                f'<text x="{_LABEL_WIDTH + ratio * scale + 6:.1f}" y="{y}">{ratio:.1f}×</text>',
            ]
    style = 'font-family="sans-serif" font-size="13" fill="#222"'
    start_tag = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {y + 16}" width="{_WIDTH}" {style}>'
    return "\n".join([start_tag, '<rect width="100%" height="100%" fill="white"/>', *elements, "</svg>\n"])
