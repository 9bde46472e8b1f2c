"""The report's figures, and the self-contained HTML page that embeds them."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import jinja2
import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from posenet.data.label_report import draw_labels
from posenet.evaluation.plots import draw_predictions
from posenet.experiments.comparison import Comparison, ModelEvaluator, Variant, get_sample_indices
from posenet.experiments.statistics import MeanStd
from posenet.experiments.tables import Table

TEMPLATE_PATH = Path(__file__).with_name("page.html")
CURVE_LABELS = {"pose/AP": "pose AP", "box/AP": "box AP", "val/pose": "validation pose loss"}


def render_html(sections: Sequence[tuple[Comparison, list[Table]]], evaluator: ModelEvaluator) -> str:
    template = jinja2.Template(TEMPLATE_PATH.read_text("utf-8"), autoescape=True, undefined=jinja2.StrictUndefined)
    with matplotlib.rc_context({"text.parse_math": False}):
        content = [(comparison.title, tables, _draw_figures(comparison, evaluator)) for comparison, tables in sections]
    return template.render(sections=content)


def _draw_figures(comparison: Comparison, evaluator: ModelEvaluator) -> dict[str, list[tuple[str, str]]]:
    """Return the (caption, data URL) of each figure, by heading."""
    if not (variants := comparison.scored_variants):
        return {}
    table = evaluator.load_table(variants[0].runs[0])
    samples = [("labels", _encode_tiles([draw_labels(table, index) for index in get_sample_indices(table)]))]
    for variant in variants:
        entry = variant.runs[0]
        table, detections = evaluator.load_table(entry), evaluator.score_model(entry).sample_detections
        tiles = [draw_predictions(table, detections, index) for index in get_sample_indices(table)]
        samples.append((variant.name + ("" if entry.seed is None else f", seed {entry.seed}"), _encode_tiles(tiles)))
    figures = {}
    if comparison.has_histories:
        figures["Learning curves"] = [("One line for each run.", _plot_learning_curves(variants))]
    caption = "Bars are one standard deviation, over seeds or timing rounds."
    figures["AP against cost"] = [(caption, _plot_ap_against_cost(comparison, evaluator))]
    return figures | {"The same images, as each variant predicts them": samples}


def _plot_learning_curves(variants: Sequence[Variant]) -> str:
    figure = _create_figure()
    for axes, (key, label) in zip(figure.axes, CURVE_LABELS.items(), strict=True):
        for index, variant in enumerate(variants):
            for run in variant.runs:
                values = {row["epoch"]: row[key] for row in run.history if key in row}
                axes.plot([*values], [*values.values()], markersize=3, linewidth=1, **_get_style(index))
        axes.set(xlabel="epoch", ylabel=label)
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    return _encode_figure(figure, variants)


def _plot_ap_against_cost(comparison: Comparison, evaluator: ModelEvaluator) -> str:
    figure = _create_figure()
    for index, variant in enumerate(comparison.scored_variants):
        ap = MeanStd.from_values(evaluator.score_model(run).ap["keypoints"].value for run in variant.runs)
        costs = evaluator.measure_cost(comparison, variant).to_cells()
        for axes, (name, cost) in zip(figure.axes[-len(costs) :], costs.items(), strict=True):
            axes.errorbar(cost.mean, ap.mean, ap.deviation, cost.deviation, capsize=3, **_get_style(index))
            axes.set(xlabel=name, ylabel="pose AP (%)")
    return _encode_figure(figure, comparison.scored_variants)


def _create_figure() -> Figure:
    figure = Figure(figsize=(14, 4.5), layout="constrained")
    for axes in figure.subplots(1, 3, subplot_kw={"axisbelow": True}):
        axes.grid(alpha=0.3)
    return figure


def _get_style(variant_index: int) -> dict[str, Any]:
    return {"color": f"C{variant_index}", "marker": "os^Dv"[variant_index // 10 % 5]}  # the colours repeat after ten


def _encode_figure(figure: Figure, variants: Sequence[Variant]) -> str:
    """Add a legend of `variants` to `figure`, and return it as a PNG data URL."""
    names, buffer = [variant.name for variant in variants], io.BytesIO()
    handles = [figure.axes[0].plot([], **_get_style(index))[0] for index in range(len(names))]
    figure.legend(handles, names, loc="outside lower center", ncols=max(140 // (max(map(len, names)) + 8), 1))
    figure.savefig(buffer, format="png", dpi=100)
    return _to_data_url("png", buffer.getvalue())


def _encode_tiles(tiles: list[np.ndarray]) -> str:
    content = cv2.imencode(".jpg", np.hstack(tiles)[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
    return _to_data_url("jpeg", content.tobytes())


def _to_data_url(image_format: str, content: bytes) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
