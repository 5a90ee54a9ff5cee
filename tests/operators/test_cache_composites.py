"""Tests `odml.cache_update` and `odml.runtime_bmm` in the forms that litert-torch exports for a ring buffer."""

import numpy as np
import pytest
from neonlite.graph.layers import Attention, Convolution, DynamicUpdateSlice
from neonlite.graph.tensor import BOOL, F32, I8, I32
from support.harness import assert_matches_reference
from support.inspection import find_scheduled_layers, schedule_net
from support.markers import requires_litert_2_5
from support.net import generate_values
from support.transformer import Transformer

# Older hosts also offer a delegate each decomposition, which would add partitions to those that these tests inspect.
pytestmark = requires_litert_2_5
HEADS, GROUP, SLOTS, DEPTH = 2, 4, 24, 16


def add_concatenation(net, parts, axis):
    return net.add_op("CONCATENATION", parts, "Concatenation", axis=axis)


def add_slice(net, x, origin, shape):
    return net.add_op("SLICE", [x, net.add_ints(origin), net.add_ints(shape)])


def add_select(net, mask, if_true, if_false):
    return net.add_op("SELECT_V2", [mask, if_true, if_false], output=(F32,))


def add_runtime_bmm(net, x, y, parameters):
    return net.add_composite(
        [x, y, parameters], lambda x, y, _: net.add_matmul(x, y, adjY=True), name="odml.runtime_bmm"
    )


def add_slot_selection(net, key, value, parameters, keys, values, token_count=1, off_value=0):
    """Add the decomposition of `odml.cache_update` for one token. Other arguments let its mask cover more slots."""
    flat = net.add_reshape(parameters, 7)
    is_valid = net.add_op("LESS", [net.add_ints([0]), add_slice(net, flat, [3], [1])], output=(BOOL,))
    slot = net.add_op("FLOOR_MOD", [add_slice(net, flat, [0], [token_count]), net.add_ints([SLOTS])])
    operands = [slot, net.add_ints(SLOTS), net.add_scalar(1), net.add_scalar(off_value)]
    one_hot = net.add_op("ONE_HOT", operands, "OneHot", (F32,), axis=-1)
    factor = net.add_reshape(net.add_op("CAST", [is_valid], output=(F32,)), 1, 1)
    routing = net.add_op("SUM", [net.add_op("MUL", [one_hot, factor], "Mul"), net.add_ints([0])], "Reducer")
    mask = net.add_op("GREATER", [routing, net.add_scalar(0)], output=(BOOL,))
    routed_key = net.add_op("MUL", [key, net.add_reshape(routing, 1, 1, SLOTS, 1)], "Mul")
    routed_value = net.add_op("MUL", [net.add_reshape(value, 1, HEADS, DEPTH, 1), routing], "Mul")
    return [
        add_select(net, net.add_reshape(mask, 1, 1, SLOTS, 1), routed_key, keys),
        add_select(net, net.add_reshape(mask, 1, 1, 1, SLOTS), routed_value, values),
    ]


def build_ring_decoder(position, valid_count, **settings):
    net = Transformer()
    net.depth, net.magnitude = SLOTS * DEPTH, 2
    parameters = net.add_fixed_input(
        np.array([position, position + 1, 0, valid_count, 0, 0, 0], I32).reshape(1, 1, 1, 7)
    )
    key, value = (net.add_random_input(1, HEADS, 1, DEPTH) for _ in range(2))
    caches = net.add_random_input(1, HEADS, SLOTS, DEPTH), net.add_random_input(1, HEADS, DEPTH, SLOTS)
    keys, values = net.add_composite(
        [key, value, parameters, *caches],
        lambda *inputs: add_slot_selection(net, *inputs, **settings),
        outputs=2,
        name="odml.cache_update",
    )
    # The exporter repeats a Boolean mask for the heads of a group by way of floats.
    mask = net.add_op("CAST", [net.add_fixed_input(np.arange(SLOTS).reshape(1, 1, 1, -1) % 5 < 3)], output=(F32,))
    mask = net.add_op("NOT_EQUAL", [add_concatenation(net, [mask] * GROUP, 1), net.add_scalar(0)], output=(BOOL,))
    scores = add_runtime_bmm(net, net.add_random_input(1, HEADS, GROUP, DEPTH), keys, parameters)
    logits = add_select(net, net.add_reshape(mask, 1, 1, GROUP, SLOTS), scores, net.add_scalar(-10000))
    result = add_runtime_bmm(net, net.add_op("SOFTMAX", [logits], "Softmax", beta=1), values, parameters)
    return net.finish(keys, values, result)


@pytest.mark.parametrize(("position", "valid_count"), [(0, 1), (23, 1), (53, 1), (-1, 1), (7, 0)])
def test_token_in_a_ring_buffer(position, valid_count):
    assert_matches_reference(build_ring_decoder(position, valid_count))


def test_ring_buffer_is_updated_in_place_and_its_attention_is_fused():
    schedule = schedule_net(build_ring_decoder(5, 1))
    assert [type(group.root) for group in schedule.aliased_copies] == [DynamicUpdateSlice] * 2
    assert sum(isinstance(layer, Attention) for layer in schedule.graph.layers) == 1


@pytest.mark.parametrize("settings", [{"token_count": 2}, {"off_value": 0.5}], ids=str)
def test_mask_that_may_cover_several_slots_stays_a_selection(settings):
    net = build_ring_decoder(5, 1, **settings)
    assert_matches_reference(net)
    assert not find_scheduled_layers(net, DynamicUpdateSlice)


@pytest.mark.parametrize(("output_scale", "aliased_count"), [(0.05, 1), (0.08, 0)])
def test_int8_cache_that_is_updated_as_floats_stays_in_place(output_scale, aliased_count):
    net = Transformer()
    cache = net.add_op("DEQUANTIZE", [net.add_random_input(HEADS, SLOTS, DEPTH, dtype=I8)], output=(F32,))
    inputs = [cache, net.add_random_input(HEADS, 3, DEPTH), net.add_fixed_input(np.array([0, 5, 0], I32))]
    updated = net.add_op("DYNAMIC_UPDATE_SLICE", inputs)
    net.add_outputs(net.add_op("QUANTIZE", [updated], output=net.make_encoding(I8, output_scale)))
    assert_matches_reference(net)
    assert len(schedule_net(net).aliased_copies) == aliased_count


def build_ring_prefill(head_count, token_count=12, second_slice_start=SLOTS):
    """Return a net that attends to the old cache and to the new tokens through separate products."""
    net = Transformer()
    net.depth, net.magnitude = SLOTS * DEPTH, 2
    row_count = GROUP * token_count
    parameters = net.add_fixed_input(np.zeros((1, 1, 1, 7), I32))
    queries = net.add_fixed_input(generate_values((1, head_count * GROUP, token_count, DEPTH), F32, net.random) / 8)
    queries = net.add_reshape(queries, 1, head_count, row_count, DEPTH)
    old_scores = add_runtime_bmm(net, queries, net.add_random_input(1, head_count, SLOTS, DEPTH), parameters)
    new_scores = net.add_matmul(queries, net.add_random_input(1, head_count, token_count, DEPTH), adjY=True)
    mask = net.add_fixed_input(net.random.random((1, 1, token_count, SLOTS + token_count)) < 0.6)
    masks = [
        add_concatenation(net, [add_slice(net, mask, [0, 0, 0, start], [1, 1, token_count, count])] * GROUP, 2)
        for start, count in ((0, SLOTS), (SLOTS, token_count))
    ]
    scores = add_concatenation(net, [old_scores, new_scores], -1)
    logits = add_select(net, add_concatenation(net, masks, 3), scores, net.add_scalar(-10000))
    weights = net.add_op("SOFTMAX", [logits], "Softmax", beta=1)
    old_weights = add_slice(net, weights, [0, 0, 0, 0], [1, head_count, row_count, SLOTS])
    new_weights = add_slice(net, weights, [0, 0, 0, second_slice_start], [1, head_count, row_count, token_count])
    old_result = add_runtime_bmm(net, old_weights, net.add_random_input(1, head_count, DEPTH, SLOTS), parameters)
    new_values = net.add_transpose(net.add_random_input(1, head_count, token_count, DEPTH), 0, 1, 3, 2)
    return net.finish(net.add_sum(old_result, net.add_matmul(new_weights, new_values, adjY=True)))


@pytest.mark.parametrize("head_count", [1, HEADS])
def test_attention_over_the_old_cache_and_the_new_tokens_is_one_layer(head_count):
    net = build_ring_prefill(head_count)
    assert_matches_reference(net)
    layer_types = [type(layer) for layer in schedule_net(net).graph.layers]
    assert layer_types.count(Attention) == 1
    assert Convolution not in layer_types


def test_products_of_overlapping_slices_stay_separate():
    assert_matches_reference(build_ring_prefill(HEADS, second_slice_start=SLOTS - 1))
