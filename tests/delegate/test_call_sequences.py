"""Random sequences of calls give the same values, shapes, errors and state with NeonLite as without it.

For a long run, NEONLITE_TEST_SEEDS gives the first model seed and the number of models. Such a run also shrinks each
failing sequence:

    NEONLITE_TEST_SEEDS="1000 500" uv run pytest tests/delegate/test_call_sequences.py
"""

import os
from collections import Counter

import hypothesis
import pytest
from hypothesis.stateful import run_state_machine_as_test
from support.call_sequences import CompiledModelMachine, InterpreterMachine
from support.harness import HOST
from support.stateful_models import FEATURES, ModelGenerator

# The machines force some fallbacks, and check the delegation of each node themselves.
pytestmark = [pytest.mark.falls_back, pytest.mark.nothing_delegated]

INTERPRETER_SEEDS = [5, 12, 31, 44, 57, 82, 89, 1079]
COMPILED_MODEL_SEEDS = [12, 24, 80]
IS_LONG_RUN = "NEONLITE_TEST_SEEDS" in os.environ
if IS_LONG_RUN:
    FIRST_SEED, MODEL_COUNT = map(int, os.environ["NEONLITE_TEST_SEEDS"].split())
    INTERPRETER_SEEDS = COMPILED_MODEL_SEEDS = range(FIRST_SEED, FIRST_SEED + MODEL_COUNT)

SETTINGS = hypothesis.settings(
    max_examples=10,
    stateful_step_count=40,
    deadline=None,
    database=None,
    derandomize=True,  # With an explicit seed, the sequences would depend on which modules other tests have imported.
    report_multiple_bugs=False,
    suppress_health_check=list(hypothesis.HealthCheck),
    phases=["generate", "shrink"] if IS_LONG_RUN else ["generate"],
)


def run_machine(machine_type, model, settings=SETTINGS):
    """Run call sequences on one model, so that they share its compiled programs."""
    print(model.format_graph())
    statistics = Counter()
    run_state_machine_as_test(lambda: machine_type(model, statistics), settings=settings)
    # In some random models every invoke fails, or the baselines never agree.
    assert IS_LONG_RUN or statistics["invoke"] >= 20, statistics


@pytest.mark.skipif(IS_LONG_RUN, reason="the seeds come from NEONLITE_TEST_SEEDS")
def test_default_seeds_cover_every_feature():
    assert set().union(*(ModelGenerator(seed).features for seed in INTERPRETER_SEEDS)) == FEATURES


@pytest.mark.parametrize("seed", INTERPRETER_SEEDS)
def test_interpreter_matches_the_baselines(seed):
    run_machine(InterpreterMachine, ModelGenerator(seed))


@pytest.mark.skipif(HOST != "ai_edge_litert", reason="only LiteRT has CompiledModel")
@pytest.mark.parametrize("seed", COMPILED_MODEL_SEEDS)
def test_compiled_model_matches_the_baselines(seed):
    model = ModelGenerator(seed)
    if model.features & {"data-dependent shape", "LSTM"}:
        pytest.skip("CompiledModel needs outputs of known sizes, and rejects state tensors")
    run_machine(CompiledModelMachine, model, hypothesis.settings(SETTINGS, max_examples=6, stateful_step_count=20))
