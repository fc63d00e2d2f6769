// The builder's matrix products, on the same kernels as the recurrent ops'.
#include <utility>

#include "iterator/builder.h"
#include "iterator/nest.h"

namespace ort_recurrent::iterator {
namespace {

// Enough rows to hide the fetching of the weights, and few enough to stay in L2 beside them.
constexpr size_t kRowsAtOnce = 96;
// Vector multiply-adds that are worth waking another thread for.
constexpr double kWorkPerThread = 40000;

// Shares the strips of one product among threads.
class StripSplitter {
 public:
  StripSplitter(Builder& builder, size_t rows, size_t strips, size_t depth)
      : pool_size_(&builder.pool_size), strips_(strips) {
    // With few rows, the time goes to reading the weights.
    const double work = double(std::clamp<size_t>(rows, 4, kRowsAtOnce) * strips) * double(depth);
    const size_t most = std::min({CeilDiv(strips, 4), kernels::ThisCpu().cores, kMaxWorkers});
    wanted_ = std::max<size_t>(1, std::min(size_t(work / kWorkPerThread), most));
    workers_ = std::min(wanted_, builder.threads);
  }

  // Calls multiply(first strip, number of strips).
  template <class Multiply>
  void Run(const Frame& frame, const Multiply& multiply) const {
    if (wanted_ == 1 || !frame.pool) return multiply(0, strips_);
    auto share = [&](size_t i) {
      const size_t first = strips_ * i / workers_;
      multiply(first, strips_ * (i + 1) / workers_ - first);
    };
    pool_size_->Run(
        *frame.pool, workers_, wanted_,
        [](void* task, size_t i) { (*static_cast<decltype(share)*>(task))(i); }, &share);
  }

 private:
  PoolSize* pool_size_;
  size_t strips_;
  size_t wanted_;
  size_t workers_;
};

// Calls visit(pointers, count, index of the first) for the rows that `nest` reaches from `start`.
template <class Visit>
void ForEachBatchOfRows(const Nest<1>& nest, const float* start, const Visit& visit) {
  const void* rows[kRowsAtOnce];
  size_t count = 0, first = 0;
  nest.ForEachElement([&](Nest<1>::Offsets at) {
    if (count == kRowsAtOnce) {
      visit(rows, count, first);
      first += std::exchange(count, 0);
    }
    rows[count++] = start + at[0];
  });
  visit(rows, count, first);
}

}  // namespace

View Builder::WithContiguousRows(const View& view) {
  return view.dims.back() <= 1 || view.strides.back() == 1 ? view : Copied(view);
}

View Builder::AllocateProduct(Stage stage, Ints shape, size_t lanes) {
  const int64_t columns = shape.back();
  shape.back() = int64_t(RoundUp(size_t(columns), lanes));
  return Allocate(stage, shape).Narrowed(shape.size(), 0, columns);
}

View Builder::Linear(View x, const Matrix<float>& matrix, const std::vector<float>& bias,
                     size_t columns) {
  if (x.rank() == 0 || size_t(x.dims.back()) != matrix.depth()) {
    Fail("its operand must have ", matrix.depth(), " columns, but has shape ", ToString(x.Shape()));
  }
  x = WithContiguousRows(x);
  Ints shape = x.Shape();
  shape.back() = int64_t(columns);
  const View out = AllocateProduct(x.stage, shape, matrix.lanes());
  if (CountOf(shape) == 0) return out;
  if (x.stage == Stage::kChunk) hoisted_weight_bytes += matrix.bytes();

  const size_t lanes = matrix.lanes();
  const size_t rows = size_t(CountOf(Dims(x.dims).first(x.rank())));
  const Address prepared = Reserve(std::min(rows, kRowsAtOnce) * matrix.prepared_row_bytes());
  Emit(x.stage, [&matrix, &bias, lanes, prepared, from = x.address, to = out.address,
                 nest = Nest<1>(std::span(&x, 1), x.rank()),
                 splitter = StripSplitter(*this, rows, matrix.strip_count(), matrix.depth())](
                    const Frame& frame) {
    const size_t stride = matrix.strip_count() * lanes;
    ForEachBatchOfRows(nest, from.In(frame), [&](const void** batch, size_t count, size_t row) {
      matrix.Prepare(batch, count, batch, reinterpret_cast<std::byte*>(prepared.In(frame)));
      splitter.Run(frame, [&](size_t first, size_t strips) {
        matrix.Multiply(batch, count, first, strips, bias.empty() ? nullptr : &bias[first * lanes],
                        to.In(frame) + row * stride + first * lanes, stride, frame.backwards);
      });
    });
  });
  return out;
}

View Builder::MatMul(View a, View b) {
  if (a.rank() == 0 || b.rank() == 0) Fail("its operands must not be scalars");
  if (a.rank() == 1) {
    const View product = MatMul(a.WithAxis(1), b);
    return product.WithoutAxis(product.rank() - (b.rank() > 1));
  }
  if (b.rank() == 1) {
    const View product = MatMul(a, b.WithAxis(2));
    return product.WithoutAxis(product.rank());
  }
  const int64_t depth = a.dims.back(), columns = b.dims.back(), height = a.dims[a.rank() - 1];
  if (b.dims[b.rank() - 1] != depth) {
    Fail("shapes ", ToString(a.Shape()), " and ", ToString(b.Shape()), " do not multiply");
  }

  // B goes into strips as often as it changes: for a run-time weight, once in a call.
  const kernels::CellKernels<float>& cell = kernels::ThisCpu().target->f32;
  const int64_t lanes = int64_t(cell.lanes), strips = (columns + lanes - 1) / lanes;
  const Ints b_batch(b.dims.begin() + 1, b.dims.end() - 2);
  Ints shape = b_batch;
  shape.insert(shape.end(), {strips, depth, lanes});
  const View packed = Allocate(b.stage, shape);
  const size_t strip_axis = packed.rank() - 2;
  const auto pack = [&](int64_t first, int64_t count, int64_t width) {
    View from = b.Narrowed(b.rank(), first * lanes, width).WithAxis(strip_axis);
    from.dims[strip_axis] = count;
    from.strides[strip_axis] = count > 1 ? lanes * b.strides.back() : 0;
    Copy(from, packed.Narrowed(strip_axis, first, count).Narrowed(packed.rank(), 0, width));
  };
  pack(0, columns / lanes, lanes);
  if (columns % lanes) pack(strips - 1, 1, columns % lanes);

  View operands[] = {WithContiguousRows(a),
                     packed.Narrowed(strip_axis, 0, 1).WithoutAxis(strip_axis)};
  const Stage stage = Align(operands);
  shape = BroadcastShape({a.dims.begin() + 1, a.dims.end() - 2}, b_batch);
  shape.insert(shape.end(), {height, columns});
  const View out = AllocateProduct(stage, shape, cell.lanes);
  if (CountOf(shape) == 0) return out;

  std::vector<View> views = {out};
  for (const View& operand : operands) {
    Ints target = out.dims;
    std::copy(operand.dims.end() - 2, operand.dims.end(), target.end() - 2);
    views.push_back(operand.Broadcast(target));
  }
  // One matrix for all: every leading axis of A is just more rows.
  const bool shared = CountOf(Dims(operands[1].dims).first(operands[1].rank() - 1)) == 1;
  View rows = views[1];
  if (!shared) std::fill(rows.dims.begin(), rows.dims.end() - 2, 1);
  if (shared && stage == Stage::kChunk)
    hoisted_weight_bytes += size_t(depth * columns) * sizeof(float);
  const kernels::Product<float> product{nullptr,
                                        0,
                                        nullptr,
                                        size_t(depth * lanes) * sizeof(float),
                                        0,
                                        size_t(depth),
                                        nullptr,
                                        nullptr,
                                        size_t(strips * lanes),
                                        false};
  Emit(stage, [product, lanes = cell.lanes, to = out.address, from = views[1].address,
               matrix = views[2].address,
               multiply = cell.multiply[size_t(kernels::StripFormat::kNative)],
               batches = Nest<3>(views, shared ? 0 : out.rank() - 1),
               nest = Nest<1>(std::span(&rows, 1), rows.rank()),
               splitter = StripSplitter(*this, size_t(CountOf(Dims(rows.dims).first(rows.rank()))),
                                        size_t(strips), size_t(depth))](const Frame& frame) {
    batches.ForEachElement([&](Nest<3>::Offsets at) {
      ForEachBatchOfRows(
          nest, from.In(frame) + at[1], [&](const void** batch, size_t count, size_t row) {
            splitter.Run(frame, [&](size_t first, size_t strip_count) {
              kernels::Product<float> p = product;
              p.rows = batch;
              p.row_count = count;
              p.strips =
                  reinterpret_cast<std::byte*>(matrix.In(frame) + at[2]) + first * p.strip_bytes;
              p.strip_count = strip_count;
              p.out = to.In(frame) + at[0] + row * p.out_stride + first * lanes;
              p.backwards = frame.backwards;
              multiply(p);
            });
          });
    });
  });
  return out;
}

}  // namespace ort_recurrent::iterator
