"""Prints the README's chart, as SVG, from the float16 table of docs/performance.md."""

import math
import re
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
COLOURS = {"1": "#c8551b", "32": "#3d6a8f"}  # by batch
WIDTH, LEFT, TOP, BAR, GAP = 720, 130, 64, 15, 12


def read_speed_ups() -> dict[str, dict[str, float]]:
    """By model, then by batch."""
    section = PAGE.read_text().partition("## H100, float16")[2].partition("\n#")[0]
    speed_ups: dict[str, dict[str, float]] = {}
    for model, batch, ratio in re.findall(r"^\| (\w+) \| (\d+) \|.*\| ([\d.]+)x \|", section, re.MULTILINE):
        speed_ups.setdefault(model, {})[batch] = float(ratio)
    return speed_ups


def text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {attributes}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x:.0f}" y="{y:.0f}" width="{width:.0f}" height="{BAR - 2}" fill="{colour}"/>'


def main() -> None:
    speed_ups = read_speed_ups()
    largest = max(ratio for ratios in speed_ups.values() for ratio in ratios.values())
    scale = (WIDTH - LEFT) / (math.ceil(largest * 4) / 4 + 0.1)
    parts = [
        text(16, 26, "Speed-up over torch.compile on an H100, float16", 'font-size="16" font-weight="bold"')
    ]
    for i, (batch, colour) in enumerate(COLOURS.items()):
        parts += [bar(LEFT + 100 * i, 39, 13, colour), text(LEFT + 100 * i + 19, 50, f"batch {batch}")]
    y = TOP
    for model, ratios in speed_ups.items():
        parts.append(text(LEFT - 10, y + BAR * len(ratios) / 2 + 3, model, 'text-anchor="end"'))
        for batch, ratio in ratios.items():
            parts.append(bar(LEFT, y, ratio * scale, COLOURS[batch]))
            parts.append(text(LEFT + ratio * scale + 6, y + 11, f"{ratio:.2f}x"))
            y += BAR
        y += GAP
    parts.append(f'<path d="M{LEFT + scale:.0f} {TOP - 6}V{y}" stroke="#222" stroke-dasharray="4 3"/>')
    parts.append(text(LEFT + scale, y + 15, "torch.compile", 'text-anchor="middle"'))
    print(f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 28}" width="{WIDTH}"')
    print('     font-family="sans-serif" font-size="12" fill="#222">')
    print('<rect width="100%" height="100%" rx="6" fill="#fff"/>', *parts, "</svg>", sep="\n")


if __name__ == "__main__":
    main()
