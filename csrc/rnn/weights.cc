#include "rnn/weights.h"

#include <algorithm>

namespace ort_recurrent {
namespace {

// Weights have a leading axis of directions, except in a cell op.
void CheckWeightShape(const Spec& spec, const Inputs& inputs, Input input,
                      std::initializer_list<size_t> sizes, const std::string& letters) {
  const bool cell = spec.op.form == OpForm::kCell;
  int64_t expected[3] = {int64_t(spec.directions)};
  size_t rank = cell ? 0 : 1;
  for (const size_t size : sizes) expected[rank++] = int64_t(size);
  if (std::ranges::equal(inputs[input].dims, Dims(expected, rank))) return;
  CheckShape(spec, input, inputs[input].dims, {expected, rank},
             ((cell ? "" : "D, ") + letters).c_str());
}

void CheckWeightType(const Spec& spec, const Inputs& inputs, Input input, DataType compute,
                     bool is_matrix) {
  const DataType type = inputs[input].type;
  const bool narrow = IsHalf(type) || (is_matrix && IsQuantized(type));
  if (type == compute || (narrow && compute == DataType::kFloat32)) return;
  Fail(spec.Label(input), " must be ",
       compute == DataType::kFloat64 ? "float64, like X"
       : is_matrix                   ? "float32, float16, bfloat16, int16 or int8"
                                     : "float32, float16 or bfloat16",
       ", but is ", ToString(type));
}

void CheckMatrixTypeAndRank(const Spec& spec, const Inputs& inputs, Input input, DataType compute) {
  CheckWeightType(spec, inputs, input, compute, true);
  const size_t rank = spec.op.form == OpForm::kCell ? 2 : 3;
  if (inputs[input].dims.size() != rank) {
    Fail(spec.Label(input), " must have rank ", rank, ", but has shape ",
         ToString(inputs[input].dims));
  }
}

void CheckScales(const Spec& spec, const Inputs& inputs, Input matrix, Input scale,
                 size_t columns) {
  const bool quantized = IsQuantized(inputs[matrix].type);
  if (inputs[scale].type != (quantized ? DataType::kFloat32 : DataType::kAbsent)) {
    Fail(spec.Label(scale), " must be ", quantized ? "float32" : "left out", " when ",
         spec.Label(matrix), " is ", ToString(inputs[matrix].type), ", but is ",
         ToString(inputs[scale].type));
  }
  if (quantized) CheckWeightShape(spec, inputs, scale, {columns}, "outputs");
}

size_t BiasBlocks(const Spec& spec) {
  return spec.split_bias ? 2 * spec.gates() : spec.gates() + spec.linear_before_reset;
}

MatrixSource SourceOf(const Tensor& weights, const Tensor& scales, size_t direction) {
  const size_t depth = size_t(weights.dims.back());
  const size_t first = direction * size_t(weights.dims[weights.dims.size() - 2]);
  return {weights.type,
          static_cast<const std::byte*>(weights.data) + first * depth * SizeOf(weights.type),
          scales ? static_cast<const float*>(scales.data) + first : nullptr, depth};
}

// Adds block `block` of one direction's values to panel `gate` of each unit of `packed`.
template <class T>
void AddBlock(const Tensor& values, size_t direction, size_t block, size_t hidden, size_t gate,
              size_t gates, std::vector<T>& packed) {
  const size_t lanes = kernels::CellKernelsOf<T>(kernels::TargetFor(hidden)).lanes;
  packed.resize(RoundUp(hidden, lanes) * gates);
  const size_t first = direction * size_t(values.dims.back()) + block * hidden;
  T unit[kernels::kMaxVectorBytes / sizeof(T)];
  for (size_t column = 0; column < hidden; column += lanes) {
    const size_t count = std::min(lanes, hidden - column);
    ReadValues(values.type,
               static_cast<const std::byte*>(values.data) + (first + column) * SizeOf(values.type),
               1, count, unit);
    for (size_t i = 0; i < count; ++i) packed[column * gates + gate * lanes + i] += unit[i];
  }
}

}  // namespace

void CheckShape(const Spec& spec, Input input, Dims actual, Dims expected, const char* letters) {
  if (std::ranges::equal(actual, expected)) return;
  Fail(spec.Label(input), " must have shape ", ToString(expected), " (", letters,
       "), but has shape ", ToString(actual));
}

Sizes CheckMatrices(const Spec& spec, const Inputs& inputs, DataType compute) {
  CheckMatrixTypeAndRank(spec, inputs, kW, compute);
  CheckMatrixTypeAndRank(spec, inputs, kR, compute);
  const bool projects = bool(inputs[kProjection]);
  if (projects) CheckMatrixTypeAndRank(spec, inputs, kProjection, compute);
  const Dims r = inputs[kR].dims;
  const int64_t implied = inputs[projects ? kProjection : kR].dims.back();
  if (spec.hidden_size && spec.hidden_size != implied) {
    Fail("attribute hidden_size is ", spec.hidden_size, ", but ",
         spec.Label(projects ? kProjection : kR), " has shape ",
         ToString(inputs[projects ? kProjection : kR].dims), ", which means ", implied);
  }
  if (implied == 0 || r.back() == 0) {
    Fail(spec.Label(kR), " must have at least one hidden unit, but has shape ", ToString(r));
  }
  const Sizes sizes{size_t(inputs[kW].dims.back()), size_t(implied), size_t(r.back())};
  const size_t columns = CheckedProduct(spec.gates(), sizes.hidden);
  const std::string gates = spec.gates() > 1 ? Join(spec.gates(), "H") : "H";
  CheckWeightShape(spec, inputs, kR, {columns, sizes.state}, gates + ", H");
  CheckWeightShape(spec, inputs, kW, {columns, sizes.inputs}, gates + ", I");
  if (projects) CheckWeightShape(spec, inputs, kProjection, {sizes.state, sizes.hidden}, "P, H");
  CheckScales(spec, inputs, kW, kWScale, columns);
  CheckScales(spec, inputs, kR, kRScale, columns);
  CheckScales(spec, inputs, kProjection, kProjectionScale, sizes.state);
  return sizes;
}

void CheckVectors(const Spec& spec, const Inputs& inputs, const Sizes& sizes, DataType compute) {
  for (const auto& [input, blocks] : {std::pair{kB, BiasBlocks(spec)}, {kPeepholes, 3}}) {
    if (!inputs[input]) continue;
    CheckWeightType(spec, inputs, input, compute, false);
    CheckWeightShape(spec, inputs, input, {blocks * sizes.hidden}, Join(blocks, "H"));
  }
}

template <class T>
Matrices<T>::Matrices(const Spec& spec, const Inputs& inputs, MatrixUse use)
    : sizes(CheckMatrices(spec, inputs, kDataTypeOf<T>)) {
  const kernels::Target& target = kernels::TargetFor(sizes.hidden);
  const size_t lanes = kernels::CellKernelsOf<T>(target).lanes;
  const std::span<const size_t> blocks(spec.gate_blocks.data(), spec.gates());
  const std::vector<ColumnRun> all_gates = InterleavedRuns(sizes.hidden, blocks, lanes);
  for (size_t d = 0; d < spec.directions; ++d) {
    Direction& packed = directions[d];
    const MatrixSource w = SourceOf(inputs[kW], inputs[kWScale], d);
    packed.input = {target, w, all_gates, use};
    if (use == MatrixUse::kConstant)
      packed.partial_unit = PartialUnit<T>::Pack(w, std::span(all_gates).last(spec.gates()), lanes);
    const MatrixSource r = SourceOf(inputs[kR], inputs[kRScale], d);
    if (spec.op.kind == CellKind::kGru && !spec.linear_before_reset) {
      packed.recurrent = {target, r, InterleavedRuns(sizes.hidden, blocks.first(2), lanes), use};
      packed.second = {target, r, InterleavedRuns(sizes.hidden, blocks.last(1), lanes), use};
    } else {
      packed.recurrent = {target, r, all_gates, use};
    }
    if (inputs[kProjection]) {
      packed.second = {target, SourceOf(inputs[kProjection], inputs[kProjectionScale], d),
                       InterleavedRuns(sizes.state, kOneBlock, lanes), use};
    }
  }
}

template <class T>
void Matrices<T>::Direction::Project(const void* const* rows, size_t row_count, size_t first_panel,
                                     size_t panels, const T* bias, T* out, size_t out_stride,
                                     bool backwards) const {
  if (partial_unit && panels && first_panel + panels == input.panel_count()) {
    panels -= partial_unit->gates();
    const size_t column = panels * input.lanes();
    partial_unit->Multiply(rows, row_count, bias ? bias + column : nullptr, out + column,
                           out_stride);
  }
  if (panels)
    input.Multiply(rows, row_count, first_panel, panels, bias, out, out_stride, backwards);
}

template <class T>
Vectors<T>::Vectors(const Spec& spec, const Inputs& inputs, const Sizes& sizes) {
  CheckVectors(spec, inputs, sizes, kDataTypeOf<T>);
  const size_t gates = spec.gates();
  for (size_t d = 0; d < spec.directions; ++d) {
    Direction& packed = directions[d];
    for (size_t gate = 0; gate < gates && inputs[kB]; ++gate) {
      const size_t block = spec.gate_blocks[gate];
      AddBlock(inputs[kB], d, block, sizes.hidden, gate, gates, packed.input_bias);
      // The reset gate scales this one recurrent bias; the others just add to the input's.
      const bool scaled = spec.linear_before_reset && gate == 2;
      if (spec.split_bias || scaled) {
        AddBlock(inputs[kB], d, gates + (spec.split_bias ? block : 0), sizes.hidden, gate, gates,
                 scaled ? packed.recurrent_bias : packed.input_bias);
      }
    }
    for (size_t gate = 0; gate < 3 && inputs[kPeepholes]; ++gate) {
      AddBlock(inputs[kPeepholes], d, gate, sizes.hidden, gate, 3, packed.peepholes);
    }
  }
}

template struct Matrices<float>;
template struct Matrices<double>;
template struct Vectors<float>;
template struct Vectors<double>;

}  // namespace ort_recurrent
