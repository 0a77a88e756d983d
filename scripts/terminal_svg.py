"""Turns a terminal's text into a picture.

    { echo '$ kubectl migfit status'; kubectl migfit status; } | python3 scripts/terminal_svg.py >docs/status.svg

The bars are drawn as shapes, since fonts leave gaps between block characters, or lack them.
"""

import re
import sys
from html import escape

COLUMN, LINE, MARGIN = 8.4, 19, 16
STYLE = "text{font:14px ui-monospace,Menlo,Consolas,monospace;fill:#dde3ea}"
# A colour, and the part of a line's height that it fills.
BLOCKS = {"█": ("#5aa7f7", 0.7), "░": ("#2c4460", 0.7), "·": ("#4a5461", 0.1)}
# A run of one block, a rule, or words with single spaces between them.
PIECES = re.compile(r"█+|░+|·+|│|[^█░·│ ]+(?: [^█░·│ ]+)*")


def shape(piece: str, column: int, row: int) -> str:
    x, y, width = MARGIN + column * COLUMN, MARGIN + row * LINE, len(piece) * COLUMN
    if piece == "│":
        return f'<path d="M{x + COLUMN / 2:g} {y}v{LINE}" stroke="#7d8896"/>'
    if piece[0] in BLOCKS:
        colour, part = BLOCKS[piece[0]]
        top = y + LINE * (1 - part) / 2
        return f'<path d="M{x:g} {top:g}h{width:g}v{LINE * part:g}H{x:g}z" fill="{colour}"/>'
    return f'<text x="{x:g}" y="{y + LINE - 5}" textLength="{width:g}">{escape(piece)}</text>'


def main() -> None:
    lines = sys.stdin.read().splitlines()
    width = round(max(map(len, lines), default=0) * COLUMN) + 2 * MARGIN
    height = len(lines) * LINE + 2 * MARGIN
    print(f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" viewBox="0 0 {width} {height}">')
    print(f'<style>{STYLE}</style><rect width="100%" height="100%" rx="8" fill="#14181e"/>')
    for row, line in enumerate(lines):
        print("".join(shape(piece[0], piece.start(), row) for piece in PIECES.finditer(line)))
    print("</svg>")


if __name__ == "__main__":
    main()
