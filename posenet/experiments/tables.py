"""Tables as Markdown, LaTeX and CSV. Each format escapes user-supplied names, so that they remain text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from posenet.experiments.statistics import Difference, MeanStd
from posenet.system.files import escape_csv_formula

LATEX_SYMBOLS = {
    **{symbol: f"\\{symbol}" for symbol in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "±": r"$\pm$", "Δ": r"$\Delta$", "≥": r"$\geq$"},
}
Cell = str | int | MeanStd | Difference


@dataclass(frozen=True)
class Table:
    caption: str
    rows: list[dict[str, Cell]]
    notes: list[str]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in sorted(self.rows, key=len, reverse=True) for column in row))

    @property
    def formatted_rows(self) -> list[list[str]]:
        return [[format_cell(row.get(column, "")) for column in self.columns] for row in self.rows]


def format_cell(cell: Cell) -> str:
    if isinstance(cell, MeanStd):
        return " ± ".join(f"{value:.{cell.decimals}f}" for value in cell[:2] if value is not None)
    if isinstance(cell, Difference):
        caveats = ["includes 0"] * cell.includes_zero + ["images only"] * (not cell.covers_seeds)
        return f"{cell.mean:+.2f} ({cell.low:+.2f} to {cell.high:+.2f}) {', '.join(caveats)}".strip()
    return " ".join(str(cell).split())


def to_markdown(title: str, tables: Sequence[Table]) -> str:
    def escape_text(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", format_cell(text))

    blocks = [f"## {escape_text(title)}"]
    for table in tables:
        lines = ["| " + " | ".join(map(escape_text, row)) + " |" for row in (table.columns, *table.formatted_rows)]
        lines.insert(1, "|---" * len(table.columns) + "|")
        blocks += [f"### {escape_text(table.caption)}", "\n".join(lines), *map(escape_text, table.notes)]
    return "\n\n".join(blocks) + "\n"


def to_latex(title: str, tables: Sequence[Table]) -> str:
    """Return `table*` environments for a document that loads booktabs and adjustbox."""

    def escape_text(text: str) -> str:
        return format_cell(text).translate(str.maketrans(LATEX_SYMBOLS))

    lines = []
    for table in tables:
        cells = (table.columns, *table.formatted_rows)
        header, *rows = ("{}" + " & ".join(map(escape_text, row)) + r" \\" for row in cells)
        lines += [
            r"\begin{table*}\centering",
            rf"\caption{{{escape_text(f'{title}. {table.caption}.')}}}",
            rf"\begin{{adjustbox}}{{max width=\linewidth}}\begin{{tabular}}{{l{'r' * (len(table.columns) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
            r"\end{tabular}\end{adjustbox}",
            rf"\par\smallskip\footnotesize {escape_text(' '.join(table.notes))}",
            "\\end{table*}\n",
        ]
    return "\n".join(lines)


def to_csv(sections: Iterable[tuple[str, Sequence[Table]]]) -> str:
    """Return one line per variant of each (title, tables) section, with each number in a separate column."""
    lines = [
        {"table": escape_csv_formula(title)}
        | {key: value for row in rows for name, cell in row.items() for key, value in _expand_cell(name, cell)}
        for title, tables in sections
        for rows in zip(*(table.rows for table in tables), strict=True)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n")
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue()


def _expand_cell(name: str, cell: Cell) -> list[tuple[str, object]]:
    if isinstance(cell, MeanStd):
        deviation = [] if cell.deviation is None else [(f"{name} sd", round(cell.deviation, 4))]
        return [(name, round(cell.mean, 4)), *deviation]
    if isinstance(cell, Difference):
        numbers = zip((name, f"{name} low", f"{name} high"), (round(value, 4) for value in cell[:3]), strict=True)
        coverage = "seeds and images" if cell.covers_seeds else "images only"
        return [*numbers, (f"{name} includes 0", cell.includes_zero), (f"{name} covers", coverage)]
    return [(escape_csv_formula(name), escape_csv_formula(format_cell(cell)))]
