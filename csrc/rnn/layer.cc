#include "rnn/layer.h"

#include <algorithm>

#include "rnn/driver.h"

namespace ort_recurrent {
namespace {

constexpr int64_t kMaxStepsOrRows = INT32_MAX;

constexpr Input kMatrixInputs[] = {kW, kR, kProjection, kWScale, kRScale, kProjectionScale};
constexpr Input kVectorInputs[] = {kB, kPeepholes};

// Packing costs a few passes over the weights. Without it, each step costs one more, or with one or
// two rows only a sum across each column. That matters less the deeper the columns are, and least
// when they are whole cache lines.
MatrixUse UseOfRunTimeWeights(const Tensor& r, int64_t steps, int64_t rows) {
  const int64_t depth = r.dims.empty() ? 0 : r.dims.back();
  const int64_t depth_per_step = (depth % 16 ? 24 : 12) * std::clamp<int64_t>(rows, 1, 2);
  const int64_t break_even = rows <= 2 ? 2 + depth / depth_per_step : 2;
  return steps <= break_even ? MatrixUse::kFewSteps : MatrixUse::kOneCall;
}

void CheckRank(const Spec& spec, const Inputs& inputs, Input input, const Layout& layout) {
  if (inputs[input].dims.size() == layout.rank()) return;
  Fail(spec.Label(input), " must have rank ", layout.rank(), " (", layout.text(),
       "), but has shape ", ToString(inputs[input].dims));
}

void CheckType(const Spec& spec, const Inputs& inputs, Input input, DataType expected) {
  if (inputs[input].type == expected) return;
  Fail(spec.Label(input), " must be ", ToString(expected), ", but is ",
       ToString(inputs[input].type));
}

int64_t RowCount(const Spec& spec, const Inputs& inputs) {
  int64_t rows = spec.x_layout.SizeIn(inputs[kX].dims, kRows);
  for (const Input input : {kH0, kC0, kMask}) {
    if (!inputs[input]) continue;
    const Layout& layout = input == kMask ? spec.mask_layout : spec.state_layout;
    CheckRank(spec, inputs, input, layout);
    if (spec.broadcast_rows && rows == 1) rows = layout.SizeIn(inputs[input].dims, kRows);
  }
  return rows;
}

Strided Bind(const Spec& spec, const Inputs& inputs, Input input, DataType type,
             const Layout& layout, PerAxis sizes) {
  const Tensor& tensor = inputs[input];
  if (!tensor) return {};
  CheckType(spec, inputs, input, type);
  if (spec.broadcast_rows && layout.SizeIn(tensor.dims, kRows) == 1) sizes[kRows] = 1;
  if (sizes[kRows] != 1 && layout.Position(kRows) < 0) {
    Fail(spec.Label(input), " has the layout ", layout.text(), ", which lacks N, but there are ",
         sizes[kRows], " rows");
  }
  CheckShape(spec, input, tensor.dims, layout.ShapeOf(sizes), layout.text().c_str());
  return {static_cast<std::byte*>(const_cast<void*>(tensor.data)), layout.Strides(sizes)};
}

// The rows, longest first; or none, if every row has every step.
template <class T>
std::vector<typename Sequence<T>::Row> RaggedRows(const Sequence<T>& s, const Tensor& lengths) {
  if (!lengths) return {};
  const Spec& spec = s.spec;
  if (lengths.type != DataType::kInt32 && lengths.type != DataType::kInt64) {
    Fail(spec.Label(kLengths), " must be int32 or int64, but is ", ToString(lengths.type));
  }
  const int64_t expected[] = {int64_t(s.rows)};
  CheckShape(spec, kLengths, lengths.dims, expected, "N");
  const auto length = [&](size_t row) -> int64_t {
    if (lengths.type == DataType::kInt32) return static_cast<const int32_t*>(lengths.data)[row];
    return static_cast<const int64_t*>(lengths.data)[row];
  };
  bool full = true;
  for (size_t row = 0; row < s.rows; ++row) {
    if (length(row) < 0 || length(row) > int64_t(s.steps)) {
      Fail(spec.Label(kLengths), " must lie between 0 and the ", s.steps, " steps of X, but is ",
           length(row), " in row ", row);
    }
    full = full && length(row) == int64_t(s.steps);
  }
  std::vector<typename Sequence<T>::Row> rows(full ? 0 : s.rows);
  for (size_t row = 0; row < rows.size(); ++row) rows[row] = {uint32_t(row), uint32_t(length(row))};
  std::ranges::sort(rows, std::greater(), &Sequence<T>::Row::length);
  return rows;
}

}  // namespace

template <class T>
void Layer::Pack(const Inputs& constants, bool vectors) {
  Packed<T> packed;
  packed.matrices.emplace(spec_, constants, MatrixUse::kConstant);
  if (vectors) packed.vectors.emplace(spec_, constants, packed.matrices->sizes);
  std::get<Packed<T>>(packed_) = std::move(packed);
}

void Layer::PackConstants(const Inputs& constants, const std::array<bool, kInputCount>& varying) {
  const auto varies = [&](Input input) { return varying[input]; };
  if (std::ranges::any_of(kMatrixInputs, varies)) return;
  const bool vectors = std::ranges::none_of(kVectorInputs, varies);
  if (constants[kW].type == DataType::kFloat64) {
    Pack<double>(constants, vectors);
  } else {
    Pack<float>(constants, vectors);
  }
}

bool Layer::Needs(Input input) const {
  const auto& [f32, f64] = packed_;
  if (std::ranges::count(kMatrixInputs, input)) return !f32.matrices && !f64.matrices;
  if (std::ranges::count(kVectorInputs, input)) return !f32.vectors && !f64.vectors;
  return true;
}

template <class T>
Sequence<T> Layer::Describe(const Inputs& inputs, const Matrices<T>& matrices,
                            const Vectors<T>& vectors) const {
  CheckRank(spec_, inputs, kX, spec_.x_layout);
  const DataType type = inputs[kX].type;
  const int64_t steps = spec_.x_layout.SizeIn(inputs[kX].dims, kSteps);
  const int64_t rows = RowCount(spec_, inputs);
  if (steps > kMaxStepsOrRows || rows > kMaxStepsOrRows) {
    Fail("it may have ", kMaxStepsOrRows, " steps and rows at most, but has ", steps, " and ",
         rows);
  }
  Sequence<T> s{spec_, matrices, vectors, type, size_t(steps), size_t(rows)};
  const auto sizes = OutputSizes(s);
  s.x = Bind(spec_, inputs, kX, type, spec_.x_layout,
             {steps, 1, rows, int64_t(matrices.sizes.inputs), 1});
  s.h0 = Bind(spec_, inputs, kH0, type, spec_.state_layout, sizes[1]);
  s.c0 = Bind(spec_, inputs, kC0, type, spec_.state_layout, sizes[2]);
  s.mask = Bind(spec_, inputs, kMask, DataType::kBool, spec_.mask_layout, {steps, 1, rows, 1, 1});
  const auto lacks_rows = [](const Layout& layout) {
    return layout.rank() && layout.text().find('N') == std::string::npos;
  };
  if (rows != 1 && (lacks_rows(spec_.y_layout) || lacks_rows(spec_.final_layout))) {
    Fail("an output's layout lacks N, but there are ", rows, " rows");
  }
  return s;
}

Sequence<float> Layer::Describe(const Inputs& inputs) const {
  const Packed<float>& packed = std::get<Packed<float>>(packed_);
  if (!packed.vectors) Fail("its weights must be constants, and not float64");
  return Describe(inputs, *packed.matrices, *packed.vectors);
}

template <class T>
void Layer::RunAs(const Inputs& inputs, Outputs& outputs, ThreadPool* pool) const {
  const Packed<T>& packed = std::get<Packed<T>>(packed_);
  Packed<T> fresh;
  if (!packed.matrices) {
    if (!Needs(kW)) {
      Fail(spec_.Label(kX), " is ", ToString(inputs[kX].type),
           ", but it and the packed weights must both be float64 or neither");
    }
    CheckRank(spec_, inputs, kX, spec_.x_layout);
    const int64_t steps = spec_.x_layout.SizeIn(inputs[kX].dims, kSteps);
    fresh.matrices.emplace(spec_, inputs,
                           UseOfRunTimeWeights(inputs[kR], steps, RowCount(spec_, inputs)));
  }
  const Matrices<T>& matrices = packed.matrices ? *packed.matrices : *fresh.matrices;
  if (!packed.vectors) fresh.vectors.emplace(spec_, inputs, matrices.sizes);

  Sequence<T> s = Describe(inputs, matrices, packed.vectors ? *packed.vectors : *fresh.vectors);
  const auto ragged = RaggedRows(s, inputs[kLengths]);
  if (!ragged.empty()) s.ragged = ragged.data();

  auto sizes = OutputSizes(s);
  for (const Input state : {kH0, kC0}) {
    // With no steps, nothing broadcasts a state.
    if (s.steps == 0 && s.rows && inputs[state])
      sizes[state][kRows] = spec_.state_layout.SizeIn(inputs[state].dims, kRows);
  }
  Strided* const targets[] = {&s.y, &s.h, &s.c};
  const size_t first = spec_.op.form == OpForm::kCell;
  for (size_t index = 0; index < spec_.op.output_count(); ++index) {
    const size_t which = first + index;
    const Layout& layout = which == 0 ? spec_.y_layout : spec_.final_layout;
    const PerAxis strides = layout.Strides(sizes[which]);
    *targets[which] = {
        static_cast<std::byte*>(outputs.Allocate(index, s.type, layout.ShapeOf(sizes[which]))),
        strides};
  }
  if (spec_.reverse_y && s.y.data && s.steps && s.rows) {
    s.y.data = s.y.At(s.steps - 1, 0, 0, SizeOf(s.type));
    s.y.strides[kSteps] *= -1;
  }
  if (s.rows == 0) return;

  s.start_backwards = start_backwards_.load(std::memory_order_relaxed);
  if (s.steps & 1) start_backwards_.store(!s.start_backwards, std::memory_order_relaxed);
  const Schedule plan = MakeSchedule(s, pool ? pool_size_.Expected() : 1);
  const Scratch scratch(ScratchBytes(s, plan));
  RunSequence(s, plan, scratch.data(), pool, &pool_size_);
}

void Layer::Run(const Inputs& inputs, Outputs& outputs, ThreadPool* pool) const {
  const DataType type = inputs[kX].type;
  if (!IsFloating(type)) {
    Fail(spec_.Label(kX), " must be float32, float64, float16 or bfloat16, but is ",
         ToString(type));
  }
  if (type == DataType::kFloat64) {
    RunAs<double>(inputs, outputs, pool);
  } else {
    RunAs<float>(inputs, outputs, pool);
  }
}

}  // namespace ort_recurrent
