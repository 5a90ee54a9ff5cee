"""Hypothesis state machines whose rules are the calls that a program makes. The sessions compare their results."""

import numpy as np
from hypothesis import strategies
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from neonlite.graph.tensor import F32

from support.differential_sessions import CompiledModelSession, Feed, InterpreterSession, generate_inputs
from support.harness import HOST
from support.stateful_models import COLUMN_COUNT, LARGE_ROW_COUNT, MAX_BATCH_SIZE, TABLE_ROW_COUNT

MAX_CONSTANT_CHANGES = 2
"""In one sequence. Each change may require a compilation."""
NEW_SIZE_COUNT, MAX_NEW_PROGRAMS = 10, 2


def build_feeds(row_indices):
    return strategies.builds(
        Feed,
        seed=strategies.integers(0, 99),
        row_index=strategies.sampled_from(row_indices),
        count=strategies.sampled_from([1, 0, 2, 3, 4]),
        condition=strategies.booleans(),
        is_negative=strategies.sampled_from([False, False, False, True]),
    )


def build_interpreter_settings():
    settings = [{}, {"num_threads": 2}]
    if HOST == "ai_edge_litert":
        settings.append({"experimental_default_delegate_latest_features": True})  # XNNPACK claims nodes first.
    return strategies.sampled_from(settings)


VALID_FEEDS = build_feeds([0, *range(TABLE_ROW_COUNT)])
OUT_OF_RANGE_FEEDS = build_feeds([LARGE_ROW_COUNT * 100, -1, TABLE_ROW_COUNT])
BATCH_SIZES = strategies.sampled_from([1, 2, 3, 0, 5, 8, 17, MAX_BATCH_SIZE])
SELECTORS = strategies.integers(0, 11)
"""Selects from a list that depends on the model, modulo its length."""


def select_item(items, selector):
    items = list(items)
    return items[selector % len(items)]


class InterpreterMachine(RuleBasedStateMachine):
    """`model` is a `ModelGenerator`. `statistics` is a `Counter` of the compared calls, by kind."""

    def __init__(self, model, statistics):
        super().__init__()
        self.model, self.statistics = model, statistics
        self.session = self.inactive_session = None
        self.constant_change_count, self.has_swept_sizes = 0, False

    @initialize()
    def load(self):
        self.session = InterpreterSession(self.model, self.statistics, {})

    @rule()
    def reload(self):
        """The new interpreter uses the same delegate."""
        self.session.load()

    @precondition(lambda self: not self.inactive_session)
    @rule(settings=build_interpreter_settings())
    def load_second_interpreter(self, settings):
        """The two share compiled programs, but neither state nor changed constants."""
        self.inactive_session = self.session
        self.session = InterpreterSession(self.model, self.statistics, settings)

    @precondition(lambda self: self.inactive_session)
    @rule(feed=VALID_FEEDS)
    def switch_interpreter(self, feed):
        self.session, self.inactive_session = self.inactive_session, self.session
        self.session.invoke(feed, ())

    @rule(batch_size=BATCH_SIZES)
    def resize(self, batch_size):
        self.session.resize(batch_size)

    @rule()
    def allocate(self):
        self.session.allocate()

    @rule()
    def allocate_invalid_shape(self):
        if HOST != "tflite_runtime":  # With XNNPACK, it crashes after a failed allocation.
            self.session.allocate_invalid_shape()

    @rule(selector=SELECTORS, feed=VALID_FEEDS)
    def set_input(self, selector, feed):
        if self.session.allocate_if_needed():
            inputs = generate_inputs(self.session.primary, self.session.batch_size, feed)
            self.session.set_input(*select_item(inputs.items(), selector))

    @precondition(lambda self: self.model.mutable_constants and self.constant_change_count < MAX_CONSTANT_CHANGES)
    @rule(selector=SELECTORS, value=strategies.sampled_from([2, 1, -3]))
    def set_constant(self, selector, value):
        index, original = select_item(self.model.mutable_constants.items(), selector)
        self.constant_change_count += 1
        self.session.is_delegation_checked = False  # A node whose constant has changed may run on the host's kernel.
        self.session.set_tensor(index, np.full_like(original, value))

    @precondition(lambda self: self.model.state_tensors and self.session.is_allocated)
    @rule(selector=SELECTORS, value=strategies.sampled_from([0.5, -0.25]))
    def set_state_tensor(self, selector, value):
        self.session.set_tensor(select_item(self.model.state_tensors, selector), np.full((1, COLUMN_COUNT), value, F32))

    @precondition(lambda self: self.session.is_allocated and self.model.features & {"LSTM", "variable"})
    @rule()
    def reset_variables(self):
        self.session.compare_call("reset variables", lambda interpreter: interpreter.reset_all_variables())

    @rule(feed=VALID_FEEDS)
    def invoke_with_new_inputs(self, feed):
        self.session.invoke(feed, self.session.input_indices)

    @rule(feed=VALID_FEEDS)
    def invoke_with_current_inputs(self, feed):
        self.session.invoke(feed, ())

    @rule(feed=OUT_OF_RANGE_FEEDS, next_feed=VALID_FEEDS)
    def invoke_with_index_out_of_range(self, feed, next_feed):
        """The second invoke shows the state that the first has left."""
        self.session.invoke(feed, self.session.input_indices)
        self.session.invoke(next_feed, ["row_index"])

    @rule(batch_size=BATCH_SIZES, feed=VALID_FEEDS)
    def resize_and_invoke_without_compiler(self, batch_size, feed):
        """Partitions that have no program for `batch_size` yet run on the host's kernels, with the same state."""
        self.session.is_compiler_enabled = self.session.is_delegation_checked = False
        self.session.resize(batch_size)
        self.session.invoke(feed, ())
        self.session.is_compiler_enabled = True

    @precondition(lambda self: self.session.has_outputs)
    @rule()
    def read_outputs_again(self):
        self.session.compare_call("read outputs", self.session.read_outputs)

    @precondition(lambda self: self.session.primary.get_aliasable_pairs())
    @rule(selector=SELECTORS, feed=VALID_FEEDS)
    def alias_buffers(self, selector, feed):
        self.session.release_alias()
        if self.session.allocate_if_needed():
            self.session.create_alias(*select_item(self.session.primary.get_aliasable_pairs(), selector))
            self.session.invoke(feed, ())

    @rule(selector=SELECTORS, batch_size=BATCH_SIZES, feed=VALID_FEEDS)
    def call_signature(self, selector, batch_size, feed):
        self.session.call_signature(select_item(self.model.signatures, selector), batch_size, feed)

    @rule(selector=SELECTORS, pair_selector=SELECTORS, batch_size=BATCH_SIZES, feed=VALID_FEEDS | OUT_OF_RANGE_FEEDS)
    def call_signature_with_aliased_buffers(self, selector, pair_selector, batch_size, feed):
        key, signature = select_item(self.model.signatures.items(), selector)
        aliased_pair = select_item([*signature.get_aliasable_pairs(), None], pair_selector)
        if batch_size == 0:  # The host's runner reallocates for each empty input, which resets an LSTM's state.
            aliased_pair = None
        self.session.call_signature(key, batch_size, feed, aliased_pair)

    @precondition(lambda self: not self.has_swept_sizes and self.session.is_delegation_checked)
    @rule(selector=SELECTORS, feed=VALID_FEEDS)
    def call_signature_with_new_sizes(self, selector, feed):
        """The first sizes compile the symbolic programs. No partition may then compile one for each further size."""
        self.has_swept_sizes = True
        program_counts = []
        load_count = self.session.load_count
        for batch_size in range(MAX_BATCH_SIZE + 1, MAX_BATCH_SIZE + 1 + 2 * NEW_SIZE_COUNT):
            self.session.call_signature(select_item(self.model.signatures, selector), batch_size, feed)
            program_counts.append(self.session.delegate.report().program_count)
        if self.session.load_count == load_count:
            new_program_count = program_counts[-1] - program_counts[-1 - NEW_SIZE_COUNT]
            assert new_program_count <= MAX_NEW_PROGRAMS, f"program counts after each new size: {program_counts}"


class CompiledModelMachine(RuleBasedStateMachine):
    """Takes the arguments of `InterpreterMachine`."""

    def __init__(self, model, statistics):
        super().__init__()
        self.model, self.statistics, self.session = model, statistics, None

    @initialize()
    def load(self):
        self.session = CompiledModelSession(self.model, self.statistics)

    @rule(is_compiler_enabled=strategies.booleans())
    def reload(self, is_compiler_enabled):
        self.session.is_compiler_enabled = is_compiler_enabled
        self.session.load()

    @rule(selector=SELECTORS, pair_selector=SELECTORS, feed=VALID_FEEDS)
    def call_signature(self, selector, pair_selector, feed):
        key, signature = select_item(self.model.signatures.items(), selector)
        self.session.call_signature(key, feed, select_item([*signature.get_aliasable_pairs(), None], pair_selector))

    @rule(selector=SELECTORS, pair_selector=SELECTORS, feed=OUT_OF_RANGE_FEEDS, next_feed=VALID_FEEDS)
    def call_signature_with_index_out_of_range(self, selector, pair_selector, feed, next_feed):
        """The second call shows the state that the first has left."""
        for call_feed in (feed, next_feed):
            self.call_signature(selector=selector, pair_selector=pair_selector, feed=call_feed)
