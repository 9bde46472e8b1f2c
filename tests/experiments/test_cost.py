from types import SimpleNamespace

import pytest
import torch
from torch import nn

from posenet.experiments.comparison import Comparison, Variant, _build_cost_row
from posenet.experiments.cost import TIMED_ROUNDS, Cost, Workload, count_flops, measure_latencies
from posenet.experiments.statistics import MeanStd
from posenet.experiments.tables import format_cell
from tests.support import build_test_network

TOKENS, WIDTH = 50, 32
ATTENTION_FLOPS = 2 * (4 * TOKENS * WIDTH**2 + 2 * TOKENS**2 * WIDTH)  # four projections and two products


@pytest.mark.parametrize("need_weights", [False, True])
def test_multihead_attention_flops_are_counted(need_weights):
    attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True).eval()
    count = count_flops(lambda x: attention(x, x, x, need_weights=need_weights), torch.zeros(1, TOKENS, WIDTH))
    assert count == (ATTENTION_FLOPS, ())
    assert torch.backends.mha.get_fastpath_enabled()


def test_transformer_layer_flops_are_counted():
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, batch_first=True).eval()
    assert count_flops(layer, torch.zeros(1, TOKENS, WIDTH)) == (ATTENTION_FLOPS + 2 * 2 * TOKENS * WIDTH * 64, ())


def test_scaled_dot_product_attention_flops_are_counted():
    count = count_flops(lambda x: nn.functional.scaled_dot_product_attention(x, x, x), torch.zeros(1, 2, TOKENS, WIDTH))
    assert count == (2 * 2 * 2 * TOKENS**2 * WIDTH, ())


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (torch.fft.rfft2, "fft"),
        (torch.linalg.svd, "svd"),
        (lambda x: torch.bilinear(x, x, torch.ones(2, 8, 8)), "trilinear"),
    ],
)
def test_operator_without_flop_formula_is_reported(function, name):
    (operator,) = count_flops(function, torch.ones(8, 8))[1]
    assert name in operator


@pytest.mark.parametrize("model", ["yolo11", "ee_yolov8", "subway"])
def test_built_in_models_have_no_uncounted_operator(model):
    network = build_test_network(f"model={model}", "scale=n").eval()
    assert count_flops(network, torch.zeros(1, 3, 64, 64))[1] == ()


def test_cost_row_has_uncounted_operators_and_latency_deviation():
    variant = Variant("fourier", [SimpleNamespace(model_path="a.pt")])
    cost = Cost(MeanStd.from_values([3, 5]), 10**6, 2.0, ("aten._fft_r2c",))
    evaluator = SimpleNamespace(measure_cost=lambda *_: cost)
    cells = _build_cost_row(Comparison("", [variant]), variant, evaluator)
    assert (cells["not in GFLOPs"], format_cell(cells["latency (ms)"])) == ("aten._fft_r2c", "4.0 ± 1.4")


def test_equal_models_get_equal_latencies_despite_warm_up_and_load_change(monkeypatch):
    clock = SimpleNamespace(seconds=0.0, calls=0)

    def predict_image(_):
        """Advance the clock by 1 s in the first round, 12 ms in the next three, and 4 ms in the remaining ones."""
        round_index, clock.calls = clock.calls // 4, clock.calls + 1
        clock.seconds += 1 if round_index == 0 else 0.012 if round_index <= 3 else 0.004

    monkeypatch.setattr("posenet.experiments.cost.time", SimpleNamespace(perf_counter=lambda: clock.seconds))
    workload = Workload(SimpleNamespace(predict_image=predict_image), [None, None])
    expected = pytest.approx(MeanStd.from_values([12] * 3 + [4] * (TIMED_ROUNDS - 3)))
    assert measure_latencies([workload, workload], warm_up_rounds=1) == [expected, expected]
