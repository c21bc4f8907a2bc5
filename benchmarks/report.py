"""Markdown tables, and targets that say whether they hold."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Target:
    what: str
    measured: float | None
    bound: float
    at_least: bool
    unit: str

    @property
    def verdict(self):
        if self.measured is None:
            return "not measured"
        holds = self.measured >= self.bound if self.at_least else self.measured <= self.bound
        return "holds" if holds else "MISSED"


class Report:
    def __init__(self):
        self.blocks = []
        self.targets = []

    def say(self, text):
        self.blocks.append(text)

    def table(self, header, rows):
        if rows:
            self.blocks.append(markdown_table(header, rows))

    def at_least(self, what, measured, bound, unit="×"):
        self.targets.append(Target(what, measured, bound, True, unit))

    def at_most(self, what, measured, bound, unit="×"):
        self.targets.append(Target(what, measured, bound, False, unit))

    def __str__(self):
        rows = [
            [
                target.what,
                "–" if target.measured is None else number(target.measured) + target.unit,
                f"{'≥' if target.at_least else '≤'} {target.bound:g}{target.unit}",
                target.verdict,
            ]
            for target in self.targets
        ]
        verdicts = [markdown_table(["target", "measured", "wanted", "verdict"], rows)] if rows else []
        return "\n\n".join(self.blocks + verdicts)


def markdown_table(header, rows):
    cells = [[cell if isinstance(cell, str) else number(cell) for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in cells)


def number(value):
    if value is None:
        return "–"
    if isinstance(value, int) or abs(value) >= 100:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}" if abs(value) >= 1 else f"{value:.3f}"


def select(results, **wanted):
    """The cases that ran to their end and have these values."""
    return [r for r in results if r["status"] == "ok" and all(r.get(name) == value for name, value in wanted.items())]


def figure(results, name, **wanted):
    """One figure of the case that has these values, or None."""
    return next((result[name] for result in select(results, **wanted)), None)


def ratio(numerator, denominator):
    return None if numerator is None or not denominator else numerator / denominator
