// Attention to a cache of inputs, which the model projects anew in each call. With few queries it
// is much less work to project those instead. For each head:
//
//   q (x W' + b)'  =  (q W) x' + q b'              p (x W' + b)  =  (p x) W' + sum(p) b
#include "base/cost.h"
#include "program/instructions/products.h"

namespace ort_recurrent::program {
namespace {

// A factor of a MatMul, as the rows of x and the columns of the matrix that it would come from.
struct Projection {
  bool is_keys;  // the matrix's columns are the product's depth, and not its columns
  Size head_size;
  std::optional<size_t> heads_axis;
  View x;  // [the factor's batch axes..., entries, inputs]
};

// `result` is the Linear's, and x its operand.
std::optional<Projection> ReadProjection(const View& factor, const View& result, const View& x) {
  const size_t rank = factor.rank();
  const Size columns = result.dims.back(), inputs = x.dims.back();
  if (factor.array != result.array || x.strides.back() != 1) return std::nullopt;
  for (size_t axis = 0; axis + 1 < x.rank(); ++axis) {
    const bool lies_alike = x.strides[axis] * columns == result.strides[axis] * inputs;
    if (!lies_alike && x.dims[axis] != 1) return std::nullopt;
  }
  const bool is_keys = factor.strides[rank - 2] == 1;
  const size_t head_axis = is_keys ? rank - 2 : rank - 1;
  if (factor.strides[head_axis] != 1) return std::nullopt;

  Projection found{is_keys, factor.dims[head_axis], {}, factor.WithoutAxis(head_axis)};
  Size covered = found.head_size;
  for (size_t axis = 0; axis + 1 < rank; ++axis) {
    Size& stride = found.x.strides[axis];
    if (stride % columns == 0) {
      stride = stride / columns * inputs;
    } else if (found.x.dims[axis] != 1) {
      if (axis + 2 == rank || stride != covered || found.heads_axis) return std::nullopt;
      found.heads_axis = axis;
      covered *= found.x.dims[axis];
      stride = 0;
    }
  }
  if (covered != columns || found.head_size % Lanes() != 0) return std::nullopt;
  found.x = found.x.WithAxis(rank - 1, inputs, 1);
  found.x.array = x.array;
  found.x.offset = x.offset;
  return found;
}

class Reassociation {
 public:
  Reassociation(Builder& builder, const Dense& dense, const Projection& projection)
      : builder_(builder), dense_(dense), projection_(projection), x_(projection.x) {}

  View TimesKeys(const View& queries) const {
    const View panels = ByHead(PanelsOf(builder_, dense_.Transposed()), 0, projection_.head_size);
    Order swapped = PlainOrder(x_.rank());
    std::swap(swapped[x_.rank() - 2], swapped[x_.rank() - 1]);
    const View scores =
        MatMul(builder_, Project(queries, panels, x_.dims.back()), x_.Permuted(swapped), true);
    if (dense_.bias.empty()) return scores;
    const View bias = Bias();
    return builder_.Apply("Add",
                          {scores, MatMul(builder_, queries, bias.WithAxis(bias.rank()), true)});
  }

  View TimesValues(const View& weights) const {
    const View panels =
        ByHead(PanelsOf(builder_, dense_.matrix), 1, projection_.head_size / Lanes());
    const View mixed = Project(MatMul(builder_, weights, x_, false), panels, projection_.head_size);
    if (dense_.bias.empty()) return mixed;
    const View total = Reduce(builder_, "ReduceSum", weights, {weights.rank() - 1}, false);
    const View bias = Bias();
    return builder_.Apply("MulAdd", {total, bias.WithAxis(bias.rank() - 1), mixed});
  }

 private:
  // Puts the batch axes in front of a constant, of whose `axis` each head has its own `count`.
  View ByHead(const View& whole, size_t axis, const Size& count) const {
    View part = whole.Narrowed(axis, 0, count);
    for (size_t batch = 0; batch + 2 < x_.rank(); ++batch) {
      part = batch == projection_.heads_axis
                 ? part.WithAxis(batch, x_.dims[batch], count * whole.strides[axis])
                 : part.WithAxis(batch);
    }
    return part;
  }

  View Bias() const {
    return ByHead(builder_.Constant(dense_.bias.data(), {dense_.columns}), 0,
                  projection_.head_size);
  }

  // `rows` has all the batch axes.
  View Project(const View& rows, View panels, const Size& columns) const {
    const size_t loop_axes = rows.rank() - 1;
    panels = panels.WithAxis(panels.rank() - 3);
    Sizes shape(rows.dims.begin(), rows.dims.end() - 1);
    std::ranges::copy(SizeSpan(panels.dims).last(3), std::back_inserter(shape));
    const View out = AllocateProduct(builder_, rows, columns);
    builder_.Emit({Contracting{}, {out, rows, panels.Broadcast(shape)}, loop_axes});
    return out;
  }

  Builder& builder_;
  const Dense& dense_;
  const Projection& projection_;
  const View& x_;
};

}  // namespace

std::optional<View> TryReassociating(Lowering& l, const View& a, const View& b) {
  Builder& builder = l.builder;
  const Instruction& linear = *l.instruction.projection;
  const Dense& dense = *static_cast<const Dense*>(linear.packed.get());
  const View x = builder.Whole(l.Register(size_t(linear.operands[0])));
  // What changes less often than a is projected less often too.
  if (builder.IsFromConstants(x) || builder.ChangesOf(x) < builder.ChangesOf(a))
    return std::nullopt;
  if (!dense.matrix.float_panels() || a.rank() < 2 || b.rank() < 2 ||
      a.dims.back() != b.dims[b.rank() - 2] || a.count() == 0 || b.count() == 0)
    return std::nullopt;

  Sizes shape =
      BroadcastShape({a.dims.begin(), a.dims.end() - 2}, {b.dims.begin(), b.dims.end() - 2});
  if (CountOf(shape) != CountOf(SizeSpan(b.dims).first(b.rank() - 2))) return std::nullopt;
  const std::optional<Projection> projection =
      ReadProjection(b, builder.Whole(l.Register(linear.first_result)), x);
  if (!projection) return std::nullopt;

  // The multiply-adds for each head.
  const Size rows = a.dims[a.rank() - 2], head_size = projection->head_size;
  const Size entries = projection->x.dims[b.rank() - 2], inputs = x.dims.back();
  const Size as_written = CheckedCount(CheckedCount(entries, head_size), inputs + rows);
  const Size reassociated = CheckedCount(CheckedCount(rows, inputs), head_size + entries);
  if (reassociated * cost::kGainFromReassociating > as_written) return std::nullopt;
  if (projection->is_keys && !dense.Transposed().float_panels()) return std::nullopt;

  std::ranges::copy(SizeSpan(a.dims).last(2), std::back_inserter(shape));
  const Reassociation product(builder, dense, *projection);
  return projection->is_keys ? product.TimesKeys(a.Broadcast(shape))
                             : product.TimesValues(a.Broadcast(shape));
}

}  // namespace ort_recurrent::program
