"""Tables of figures, as Markdown and as JSON."""

from dataclasses import asdict, dataclass

from harness.figures import Runs, Spread, Verdict

Cell = str | int | float | Runs | Spread | Verdict


def figure(value: float) -> str:
    return f"{value:.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def _text(cell: Cell) -> str:
    match cell:
        case Runs():
            return _text(cell.spread())
        case Spread(median, lowest, highest) if lowest == highest:
            return figure(median)
        case Spread(median, lowest, highest):
            return f"{figure(median)} ({figure(lowest)} to {figure(highest)})"
        case Verdict(limit, holds):
            return f"{limit:g}: {'holds' if holds else '**missed**'}"
        case float():
            return figure(cell)
    return str(cell)


def _data(cell: Cell) -> object:
    if isinstance(cell, Runs):
        return asdict(cell.spread()) | {"runs": cell.values}
    return asdict(cell) if isinstance(cell, Spread | Verdict) else cell


@dataclass(frozen=True)
class Table:
    title: str
    # Each maps column headings to cells, and may lack some.
    rows: list[dict[str, Cell]]
    # The headings of the ratios that the run's chart shows, if it is of this table.
    charted: tuple[str, ...] = ()

    def markdown(self) -> str:
        headings = list(dict.fromkeys(heading for row in self.rows for heading in row))
        rules = [
            "---" if all(isinstance(row.get(heading, ""), str) for row in self.rows) else "--:"
            for heading in headings
        ]
        cells = ([_text(row.get(heading, "")) for heading in headings] for row in self.rows)
        lines = [f"| {' | '.join(line)} |" for line in (headings, rules, *cells)]
        return "\n".join([self.title, "", *lines, ""])

    def data(self) -> dict[str, object]:
        rows = [{heading: _data(cell) for heading, cell in row.items()} for row in self.rows]
        return {"title": self.title, "rows": rows}


def not_run(title: str, reason: str) -> Table:
    return Table(title, [{"Not run": reason}])


def judged(ratio: Runs, limit: float | None) -> dict[str, Cell]:
    """The cells for a ratio, and for its target if it has one."""
    if limit is None:
        return {"Ratio": ratio}
    return {"Ratio": ratio, "Target": Verdict.at_most(limit, ratio)}
