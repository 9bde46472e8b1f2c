import math

import pytest

from posenet.config.schema import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInt,
    Positive,
    PositiveOrInfinite,
    build_component,
    convert_settings,
)
from posenet.errors import UserError
from posenet.losses.box import BOX_LOSSES


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("value_type", [Positive, NonNegative, Fraction])
def test_float_types_reject_non_finite_values(value_type, value):
    with pytest.raises(UserError, match="Expected"):
        convert_settings(value, value_type)


def test_upper_bound_accepts_inf_but_not_nan():
    assert convert_settings(math.inf, PositiveOrInfinite) == math.inf
    with pytest.raises(UserError, match="Expected"):
        convert_settings(math.nan, PositiveOrInfinite)


@pytest.mark.parametrize("value_type", [Count, NonNegativeInt])
def test_integer_types_reject_values_above_int64(value_type):
    assert convert_settings(2**63 - 1, value_type) == 2**63 - 1
    with pytest.raises(UserError, match="<= 9223372036854775807"):
        convert_settings(2**63, value_type)


def test_error_names_infinite_component_option():
    with pytest.raises(UserError, match=r"box_loss\.alpha=inf is not valid\. Expected a finite number"):
        build_component("box_loss", BOX_LOSSES, {"name": "wiou", "alpha": math.inf}, 10)


@pytest.mark.parametrize("spec", [{}, {"name": ["ciou"]}])
def test_error_for_invalid_component_name_lists_choices(spec):
    with pytest.raises(UserError, match="Choose one of: ciou"):
        build_component("box_loss", BOX_LOSSES, spec, 10)
