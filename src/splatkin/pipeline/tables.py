"""Plain-text tables for printed results."""

from collections.abc import Sequence


def format_table(rows: Sequence[Sequence[str]]) -> str:
    """Format `rows` with the first column left-aligned and the other columns right-aligned."""
    label_width, *value_widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = []
    for label, *values in rows:
        cells = [label.ljust(label_width), *map(str.rjust, values, value_widths)]
        lines.append("  ".join(cells))
    return "\n".join(lines)
