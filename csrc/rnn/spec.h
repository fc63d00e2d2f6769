// What a recurrent node computes and how its tensors are laid out, read from its attributes. The
// standard ops, our sequence and cell ops and the NumPy classes differ only in what is here.
#pragma once

#include <array>
#include <span>
#include <string>

#include "base/attributes.h"
#include "kernels/api.h"
#include "rnn/layout.h"

namespace ort_recurrent {

enum class CellKind : uint8_t { kLstm, kGru, kRnn };
enum class OpForm : uint8_t { kStandard, kSequence, kCell };
enum class MaskedOutput : uint8_t { kZero, kPrevious, kState };
// What becomes of an infinity or a NaN in a gate. ORT's own nodes differ by whether B is given.
enum class NonFinite : uint8_t { kKeep, kAsOrt, kAsOrtWithBias };

// Every input that some form has.
enum Input : uint8_t {
  kX,
  kH0,
  kC0,
  kLengths,
  kW,
  kR,
  kB,
  kPeepholes,
  kProjection,
  kMask,
  kWScale,
  kRScale,
  kProjectionScale,
  kInputCount
};
using Inputs = std::array<Tensor, kInputCount>;

struct Op {
  const char* name;
  CellKind kind;
  OpForm form;
  std::span<const Input> inputs;  // in the node's order

  // A cell op has no Y.
  size_t output_count() const { return (form != OpForm::kCell) + 1 + (kind == CellKind::kLstm); }
};

std::span<const Op> RecurrentOps();
const Op* FindRecurrentOp(const std::string& name);

struct Spec {
  // `has_bias` matters only to a standard node.
  Spec(const Op& op, const Attributes& attributes, bool has_bias = false);

  size_t gates() const {
    return op.kind == CellKind::kLstm ? 4 : op.kind == CellKind::kGru ? 3 : 1;
  }
  // What follows a step's first product.
  kernels::GateStage first_stage() const {
    using kernels::GateStage;
    if (op.kind == CellKind::kGru)
      return linear_before_reset ? GateStage::kGruLinearBeforeReset : GateStage::kGruReset;
    return op.kind == CellKind::kLstm ? GateStage::kLstm : GateStage::kRnn;
  }
  bool IsReversed(size_t direction) const { return reverse || direction == 1; }
  // An input as messages name it.
  std::string Label(Input input) const;

  const Op& op;
  int64_t hidden_size = 0;  // 0: whatever R says
  size_t directions = 1;
  bool reverse = false;
  bool linear_before_reset = false;
  std::array<kernels::GateOptions, 2> options{};  // by direction
  std::array<bool, 2> usual_activations{};
  std::array<size_t, 4> gate_blocks{};  // where each FICO or ZRH gate is in the weights
  bool split_bias = false;              // B is ONNX's: Wb, then Rb
  bool empty_rows_keep_state = false;
  bool broadcast_rows = false;
  bool reverse_y = false;  // Y runs from the last step of X to the first
  MaskedOutput masked_output = MaskedOutput::kZero;
  Layout x_layout, state_layout, mask_layout, y_layout, final_layout;
  std::array<std::string, kInputCount> tensor_names;  // in the model, if there is one
};

}  // namespace ort_recurrent
