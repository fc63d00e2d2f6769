// The arena, copies, maps and reductions. Products are in products.cc.
#include "iterator/builder.h"

#include <cstring>

#include "iterator/nest.h"

namespace ort_recurrent::iterator {

Stage Builder::Align(std::span<View> operands) {
  Stage stage = Stage::kOnce;
  for (const View& operand : operands) stage = std::max(stage, operand.stage);
  if (stage == Stage::kStep) {
    for (View& operand : operands) operand = operand.ForStep();
  }
  return stage;
}

Address Builder::Reserve(size_t bytes) {
  const Address address{0, int64_t(arena_bytes / sizeof(float)), 0};
  arena_bytes += RoundUp(bytes, kCacheLine) + kernels::kMaxVectorBytes;
  if (arena_bytes > kMaxScratchBytes) {
    Fail("it needs more than the limit of ", kMaxScratchBytes, " bytes of scratch memory");
  }
  return address;
}

View Builder::Allocate(Stage stage, const Ints& shape) {
  View view;
  view.stage = stage;
  view.dims = {stage == Stage::kChunk ? chunk_steps : 1};
  view.dims.insert(view.dims.end(), shape.begin(), shape.end());
  view.strides = ContiguousStrides(view.dims);
  const size_t bytes = size_t(CountOf(view.dims)) * sizeof(float);
  if (stage == Stage::kChunk) chunk_bytes += bytes;
  if (stage != repeated_) {
    view.address = Reserve(bytes);
    return view;
  }
  auto found = free_.lower_bound(bytes);
  if (found == free_.end()) found = free_.emplace(RoundUp(bytes, kCacheLine), Reserve(bytes));
  view.address = found->second;
  // The map's own node goes back, so that letting go cannot fail.
  using Block = decltype(free_)::node_type;
  view.lease = std::shared_ptr<Block>(new Block(free_.extract(found)), [this](Block* block) {
    free_.insert(std::move(*block));
    delete block;
  });
  return view;
}

Task Builder::CopyTask(const View& from, const View& to) {
  if (CountOf(to.dims) == 0) return [](const Frame&) {};
  const View views[] = {to, from.Broadcast(to.dims)};
  const Nest<2> nest(views, to.dims.size());
  const bool runs = nest.columns.strides == Nest<2>::Offsets{1, 1};
  const Address target = to.address, source = from.address;
  if (runs && nest.rows.count == 1) {
    return [target, source, bytes = size_t(nest.columns.count) * sizeof(float)](
               const Frame& frame) { std::memcpy(target.In(frame), source.In(frame), bytes); };
  }
  return [=](const Frame& frame) {
    const auto rows = nest.rows, columns = nest.columns;
    nest.ForEachBlock([&](Nest<2>::Offsets at) {
      for (int64_t r = 0; r < rows.count; ++r) {
        float* out = target.In(frame) + at[0] + r * rows.strides[0];
        const float* in = source.In(frame) + at[1] + r * rows.strides[1];
        if (runs && columns.count >= 8) {
          std::memcpy(out, in, size_t(columns.count) * sizeof(float));
          continue;
        }
#pragma GCC unroll 4
        for (int64_t c = 0; c < columns.count; ++c) {
          out[c * columns.strides[0]] = in[c * columns.strides[1]];
        }
      }
    });
  };
}

void Builder::Copy(const View& from, const View& to) {
  Emit(to.stage, CopyTask(to.stage == Stage::kStep ? from.ForStep() : from, to));
}

View Builder::Copied(const View& view) {
  const View copy = Allocate(view.stage, view.Shape());
  Copy(view, copy);
  return copy;
}

View Builder::Map(const kernels::MapKernel& kernel, std::vector<View> operands, float alpha,
                  float beta) {
  Ints shape;
  for (View& operand : operands) {
    shape = BroadcastShape(shape, operand.Shape());
    // The kernel reads vectors along the operand's last axis that is longer than 1.
    size_t last = operand.rank();
    while (last > 0 && operand.dims[last] == 1) --last;
    const bool strided = operand.dims[last] > 1 && uint64_t(operand.strides[last]) > 1;
    if (strided || !operand.has_slack) operand = Copied(operand);
  }
  const Stage stage = Align(operands);
  const View out = Allocate(stage, shape);
  if (CountOf(shape) == 0) return out;

  std::vector<View> views = {out};
  for (const View& operand : operands) views.push_back(operand.Broadcast(out.dims));
  Nest<4> nest(views, out.dims.size());
  kernels::Map map{nullptr, size_t(nest.rows.count), size_t(nest.columns.count), {}, alpha, beta};
  std::array<Address, 4> addresses{out.address};
  for (size_t i = 0; i < operands.size(); ++i) {
    addresses[i + 1] = operands[i].address;
    map.in[i] = {nullptr, nest.rows.strides[i + 1], nest.columns.strides[i + 1] == 0};
  }
  Emit(stage, [nest = std::move(nest), map, addresses, run = kernel.run](const Frame& frame) {
    nest.ForEachBlock([&](Nest<4>::Offsets at) {
      kernels::Map block = map;
      block.out = addresses[0].In(frame) + at[0];
      for (size_t i = 0; i < 3; ++i) block.in[i].data = addresses[i + 1].In(frame) + at[i + 1];
      run(block);
    });
  });
  return out;
}

View Builder::Reduce(const kernels::ReduceKernel& kernel, const View& view, size_t axes) {
  const View in = view.has_slack ? Contiguous(view) : Copied(view);
  const Ints shape = in.Shape();
  const View out = Allocate(in.stage, {shape.begin(), shape.end() - ptrdiff_t(axes)});
  Emit(in.stage,
       [run = kernel.run, from = in.address, to = out.address, rows = size_t(CountOf(out.dims)),
        columns = size_t(CountOf(Dims(shape).last(axes)))](const Frame& frame) {
         run(from.In(frame), rows, columns, to.In(frame));
       });
  return out;
}

}  // namespace ort_recurrent::iterator
