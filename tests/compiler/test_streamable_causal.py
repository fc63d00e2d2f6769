"""Running sums, counts of frames, attention and cropped residuals give the same in chunks."""

import numpy as np
import onnx
import pytest

import causal_layers as causal
from causal_layers import RandomCausalLayers, attention
from graphs import ops_in
from helpers import SHARED, assert_close, enabled, needs_shared, stock
from ort_recurrent import Stream, make_streamable
from streamed_layers import Layers, check_streams, timing_of


def streams(layers, frames=24):
    g = Layers()
    return check_streams(g.model(layers(g, g.signal(frames))), g.feeds, lengths=(1, 2, 7))


@pytest.mark.parametrize(("behind", "ahead"), [(None, 0), (None, 2), (0, 0), (4, 0), (3, 2)])
@pytest.mark.parametrize("mask", causal.MASKS)
def test_attention_under_a_mask(mask, behind, ahead):
    streamable = streams(lambda g, x: attention(g, x, mask, behind, ahead))
    (output,) = timing_of(streamable)["outputs"].values()
    assert output["delay"] == ahead


@pytest.mark.parametrize("behind", [None, 5])
def test_causal_attention_is_one_program_whose_cache_holds_what_is_seen(behind):
    g = Layers()
    streamable = make_streamable(g.model(attention(g, g.signal(), behind=behind)))
    assert len(ops_in(streamable)) == 1
    stream = Stream(enabled(streamable))
    stream.step(g.feeds)
    sizes = [value.size for value in stream.state.values() if value.dtype == np.float32]
    assert sizes == [2 * 4 * (behind or 24)] * 2


def test_a_frame_that_is_not_yet_real_spoils_nothing():
    """Before the convolution's first frame, the logarithm sees zeros."""

    def layers(g, x):
        late = g.Log(g.Abs(g.Conv(x, g.weights(4, 4, 3), pads=[0, 2])))
        return attention(g, causal.running_norm(g, g.Mul(late, 0.1)), behind=2, ahead=1)

    streams(layers)


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("count", causal.COUNTS)
def test_a_running_norm(count, exclusive):
    streams(lambda g, x: causal.running_norm(g, x, count, exclusive=exclusive))
    streams(lambda g, x: causal.running_norm(g, g.conv(x, 4, strides=[2]), count))


def test_rows_of_a_running_sum_can_start_again():
    g = Layers()
    model = g.model(g.CumSum(g.signal(), 2))
    stream = Stream(enabled(make_streamable(model)))
    stream.step(g.feeds)
    stream.reset([1])
    (y,), (whole,) = stream.step(g.feeds).values(), stock(model).run(None, g.feeds)
    assert_close([y[0], y[1]], [whole[0] + whole[0, :, -1:], whole[1]])


@pytest.mark.parametrize("how", ["sines", "rows", "slice"])
def test_positions(how):
    streams(lambda g, x: causal.with_positions(g, g.gru(x), how))


@pytest.mark.parametrize("is_centred", [False, True])
def test_cropped_residuals(is_centred):
    def layers(g, x):
        return causal.cropped_residual(g, causal.cropped_residual(g, x, 4, is_centred), 3, False)

    streams(layers)


@pytest.mark.parametrize("seed", range(60))
def test_random_causal_models(seed):
    g = RandomCausalLayers(seed)
    x = attention(g, g.signal(72), g.pick(*causal.MASKS), g.pick(None, 2))
    for _ in range(g.number(1, 3)):
        x = g.causal_layer(x)
    check_streams(g.model(x), g.feeds, lengths=() if g.rounds_up else (3, 8), seed=seed)


def masked(mask):
    return lambda g, x: attention(g, x, lambda g, x, scores, *_: mask(g, x, scores))


def hides_its_blocks(g, x, scores):
    blocks = g.Div(causal.positions(g, x), 4)
    return g.Where(g.Less(g.Unsqueeze(blocks, [1]), g.Unsqueeze(blocks, [0])), -1e4, scores)


def hides_one_pair(g, x, scores):
    table, length = causal.band(None, 0), g.Unsqueeze(g.length(x, 2), [0])
    table[200, 100] = False
    return g.Where(g.Slice(table, [0, 0], g.Concat(length, length, axis=0)), scores, -1e4)


def hides_low_scores_only(g, x, scores):
    return g.Where(g.Greater(scores, 0.5), scores, causal.by_comparisons(g, x, scores, None, 0))


def scaled_by_the_length(g, x, scores):
    scale = g.Expand(g.Cast(g.length(x, 2), to=1), g.Shape(scores))
    return causal.by_comparisons(g, x, g.Mul(scores, scale), None, 0)


def biased_by_a_triangle_of_heads(g, x, scores):
    ones = g.Expand(1.0, g.Concat([2], g.frames_in(x), axis=0))
    bias = g.Expand(g.Unsqueeze(g.Trilu(ones, 0, upper=0), [1]), g.Shape(scores))
    return causal.by_comparisons(g, x, g.Add(scores, bias), None, 0)


def with_weights(change):
    """A causal attention whose weights are changed after its Softmax."""

    def layers(g, x):
        frames = g.Transpose(x, perm=[0, 2, 1])
        scores = g.MatMul(frames, x)
        weights = g.Softmax(causal.by_comparisons(g, x, scores, None, 0), axis=-1)
        return g.MatMul(change(g, weights, scores), g.Neg(frames))

    return layers


def test_weights_may_be_changed_after_the_softmax():
    streams(with_weights(lambda g, weights, _: g.Where(g.IsNaN(weights), 0.0, weights)))


def test_a_number_counts_each_time_that_a_mask_adds_it():
    def nine_behind(g, x, scores):
        places = causal.positions(g, x)
        moved = g.Add(places, 3)
        keys = g.Sub(g.Add(g.Add(moved, moved), moved), g.Add(places, places))
        causal_scores = causal.by_comparisons(g, x, scores, None, 0)
        return g.Where(g.Less(keys, g.Unsqueeze(places, [1])), -1e4, causal_scores)

    streams(masked(nine_behind))


REFUSED = {
    "joins masked scores": masked(hides_low_scores_only),
    "bring hidden frames back": with_weights(lambda g, weights, s: g.Add(weights, g.Relu(s))),
    "whose scores are high": masked(
        lambda g, x, s: g.Mul(
            g.Sub(s, 1.0), g.Where(g.Greater(causal.distances(g, x), 0), 1e4, 1.0)
        )
    ),
    "not only on positions": masked(scaled_by_the_length),
    "from Trilu node": masked(biased_by_a_triangle_of_heads),
    "give it a causal mask": masked(lambda g, x, scores: scores),
    "however far ahead": masked(
        lambda g, x, s: g.Where(g.Less(causal.distances(g, x), -2), -1e4, s)
    ),
    "in view however far": masked(
        lambda g, x, s: g.Where(g.Greater(causal.distances(g, x), 0), -5.0, s)
    ),
    "hides a frame from itself": masked(
        lambda g, x, s: g.Where(g.Greater(causal.distances(g, x), -1), -1e4, s)
    ),
    "not known to depend only on the distance": masked(hides_its_blocks),
    "differs between pairs": masked(hides_one_pair),
    "mixes the scores": masked(lambda g, x, s: g.Sub(s, g.ReduceMax(s, axes=[2]))),
    "CumSum": lambda g, x: g.CumSum(g.gru(x), 2, reverse=1),
    "A running sum, as CumSum gives": lambda g, x: g.Sub(x, g.ReduceMean(g.gru(x), axes=[2])),
    "on the length": lambda g, x: g.Div(g.CumSum(x, 2), g.Cast(g.length(x, 2), to=1)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_not_causal_is_refused(message):
    g = Layers()
    model = g.model(REFUSED[message](g, g.signal()))
    with pytest.raises(ValueError, match=f"because of .*{message}"):
        make_streamable(model)


@needs_shared
@pytest.mark.parametrize(
    "name", ["cropped_residuals", "separator_cumulative_norm", "window_attention"]
)
def test_found_models(name):
    folder = SHARED / "found/streaming" / name
    check_streams(onnx.load(folder / "model.onnx"), dict(np.load(folder / "inputs.npz")))


def test_naming_the_batch_axis_does_not_let_one_row_reset_the_count_of_all():
    g = Layers()
    streamable = make_streamable(g.model(causal.running_norm(g, g.signal())))
    stream = Stream(enabled(streamable), batch_axis=0)
    stream.step(g.feeds)
    with pytest.raises(ValueError, match="'state_position' is not kept by row"):
        stream.reset([0])
