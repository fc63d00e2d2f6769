"""Layers that are causal without a window: running norms, positions, attention and crops.

Each takes and gives frames [rows, 4, time], as those of `RandomLayers` do.
"""

import numpy as np

from streamed_layers import END, RandomLayers

TABLE = 400


def positions(g, x):
    return g.Range(0, g.length(x, 2), 1)


def distances(g, x):
    """The key's position less the query's."""
    places = positions(g, x)
    return g.Sub(g.Unsqueeze(places, [0]), g.Unsqueeze(places, [1]))


def band(behind, ahead, size=TABLE):
    offsets = np.arange(size) - np.arange(size)[:, None]
    return (offsets <= ahead) & (offsets >= -(size if behind is None else behind))


def by_comparisons(g, x, scores, behind, ahead):
    hidden = g.Greater(offsets := distances(g, x), ahead)
    hidden = hidden if behind is None else g.Or(hidden, g.Less(offsets, -behind))
    return g.Where(hidden, -1e4, scores)


def by_triangles(g, x, scores, behind, ahead):
    square = g.Concat(*[g.Unsqueeze(g.length(x, 2), [0])] * 2, axis=0)
    mask = g.Trilu(g.Expand(-np.inf, square), ahead + 1)
    if behind is not None:
        mask = g.Add(mask, g.Trilu(g.Expand(-1e9, square), -behind - 1, upper=0))
    return g.Add(scores, mask)


def by_a_table(g, x, scores, behind, ahead):
    length = g.Unsqueeze(g.length(x, 2), [0])
    table = band(behind, ahead)[None, None].astype("f")
    cut = g.Slice(g.Slice(table, [0], length, [2]), [0], length, [3])
    return g.Where(g.Equal(cut, 0.0), -np.inf, scores)


def by_the_scores_shape(g, x, scores, behind, ahead):
    seen = g.Trilu(g.Expand(1.0, g.Shape(scores)), ahead, upper=0)
    seen = seen if behind is None else g.Trilu(seen, -behind)
    return g.Sub(g.Mul(scores, seen), g.Mul(g.Sub(1.0, seen), 1e4))


def with_a_bias(g, x, scores, behind, ahead):
    bias = g.Gather(g.weights(2, 7), g.Clip(g.Add(distances(g, x), 3), 0, 6), axis=1)
    return by_comparisons(g, x, g.Add(scores, bias), behind, ahead)


MASKS = by_comparisons, by_triangles, by_a_table, by_the_scores_shape, with_a_bias


def attention(g, x, mask=by_comparisons, behind=3, ahead=0, by_einsum=False):
    frames = g.Transpose(x, perm=[0, 2, 1])

    def heads(order):
        split = g.Reshape(g.MatMul(frames, g.weights(4, 4)), [0, 0, 2, 2])
        return g.Transpose(split, perm=order)

    queries, values = heads([0, 2, 1, 3]), heads([0, 2, 1, 3])
    if by_einsum:
        scores = g.Einsum(queries, heads([0, 1, 2, 3]), equation="bhid,bjhd->bhij")
    else:
        scores = g.MatMul(queries, heads([0, 2, 3, 1]))
    weights = g.Softmax(mask(g, x, g.Div(scores, 1.5), behind, ahead), axis=-1)
    if by_einsum:
        mixed = g.Einsum(weights, values, equation="bhij,bhjd->bhid")
    else:
        mixed = g.MatMul(weights, values)
    return g.Add(x, g.Reshape(g.Transpose(mixed, perm=[0, 1, 3, 2]), [0, 4, -1]))


def counted_in_floats(g, x):
    return g.Range(1.0, g.Cast(g.Add(g.length(x, 2), 1), to=1), 1.0)


def counted_by_fours(g, x):
    limit = g.Mul(g.Add(g.Cast(g.length(x, 2), to=1), 1.0), 4.0)
    return g.Div(g.Range(4.0, limit, 4.0), 4.0)


def counted_by_ones(g, x):
    return g.CumSum(g.Expand(1.0, g.Shape(x)), 2)


COUNTS = counted_in_floats, counted_by_fours, counted_by_ones


def running_norm(g, x, count=counted_in_floats, **attributes):
    total = g.CumSum(g.ReduceMean(x, axes=[1]), 2, **attributes)
    return g.Sub(x, g.Div(total, count(g, x)))


def with_positions(g, x, how):
    if how == "sines":
        return g.Add(x, g.Sin(g.Mul(g.Cast(positions(g, x), to=1), g.weights(4, 1))))
    if how == "rows":
        return g.Add(x, g.Gather(g.weights(4, TABLE), positions(g, x), axis=1))
    return g.Add(x, g.Slice(g.weights(4, TABLE), [0], g.Unsqueeze(g.length(x, 2), [0]), [1]))


def cropped_residual(g, x, size, is_centred):
    y = g.conv(x, size)
    lost = g.Sub(g.length(x, 2), g.length(y, 2))
    start = g.Unsqueeze(g.Div(lost, 2) if is_centred else lost, [0])
    end = g.Add(start, g.length(y, 2)) if is_centred else [END]
    return g.Add(y, g.Slice(x, start, end, [2]))


class RandomCausalLayers(RandomLayers):
    def causal_layer(self, x):
        kind = self.pick("attention", "attention", "norm", "positions", "crop", "any", "any")
        if kind == "attention":
            behind, ahead = self.pick(None, 0, 1, 5), self.pick(0, 0, 1, 3)
            return attention(self, x, self.pick(*MASKS), behind, ahead, self.pick(False, True))
        if kind == "norm":
            return running_norm(self, x, self.pick(*COUNTS), exclusive=self.pick(0, 1))
        if kind == "positions":
            return with_positions(self, x, self.pick("sines", "rows", "slice"))
        if kind == "crop":
            return cropped_residual(self, x, self.number(2, 5), self.pick(False, True))
        return self.any_layer(x)
