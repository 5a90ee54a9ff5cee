"""Tests every operator in every supported type, with generated shapes, options and quantization.

NEONLITE_TEST_EXAMPLES sets the number of models for each operator and type. Generation is deterministic.
"""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from neonlite.converter.operators import OPERATORS
from support.harness import assert_matches_reference, get_example_count
from support.operator_generators import GENERATORS, OperatorCase, generate_model

pytestmark = pytest.mark.kernels

TESTED_ELSEWHERE = {
    *("DENSIFY", "STABLEHLO_COMPOSITE", "LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"),
    *("IF", "WHILE", "CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE"),
    *("SVDF", "BIDIRECTIONAL_SEQUENCE_LSTM", "MaxPoolingWithArgmax2D", "MaxUnpooling2D"),
    *("TFLite_Detection_PostProcess", "Convolution2DTransposeBias", "MaxPool3D", "AveragePool3D"),
    *("aeq.hadamard_rotation", "gated_delta_update"),
}
hypothesis_settings = settings(
    max_examples=get_example_count(3),
    derandomize=True,
    deadline=None,
    phases=[Phase.generate],
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)


def test_every_operator_is_covered():
    assert set(GENERATORS) | TESTED_ELSEWHERE == set(OPERATORS)


@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name in GENERATORS for dtype in OPERATORS[name].types], ids=str
)
@hypothesis_settings
@given(data=st.data())
def test_operator_matches_reference(name, dtype, data):
    case = generate_model(OperatorCase(name, dtype, data.draw))
    # Measuring rounding bias needs many independent values, so separate tests cover it.
    assert_matches_reference(case, unbiased=False, **case.checks)
