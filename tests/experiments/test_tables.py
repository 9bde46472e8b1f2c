import csv
import io

from posenet.experiments.statistics import Difference, MeanStd
from posenet.experiments.tables import Table, to_csv, to_latex, to_markdown

NAME = "=a|b_c <i>*50%* \\input{x}\n$"
TABLES = [
    Table("Pose", [{"variant": NAME, "AP": MeanStd.from_values([40, 42]), "Δ": Difference(1, -0.5, 2.5, True)}], [])
]


def test_markdown_escapes_variant_names():
    row = to_markdown("Title", TABLES).splitlines()[-1]
    assert row == r"| =a\|b_c \<i\>\*50%\* \\input{x} \$ | 41.0 ± 1.4 | +1.00 (-0.50 to +2.50) includes 0 |"


def test_latex_escapes_variant_names():
    text = to_latex("Title", TABLES)
    assert r"=a\textbar{}b\_c \textless{}i\textgreater{}*50\%* \textbackslash{}input\{x\} \$ & 41.0 $\pm$ 1.4" in text
    assert text.isascii()


def test_csv_has_numeric_columns_and_escapes_formulas():
    (line,) = csv.DictReader(io.StringIO(to_csv([("Title", TABLES)])))
    assert line["variant"].startswith("'=a|b_c")
    assert [float(line[key]) for key in ("AP", "AP sd", "Δ low")] == [41, 1.4142, -0.5]
