#include "rnn/spec.h"

#include <algorithm>
#include <cfloat>
#include <cmath>

namespace ort_recurrent {
namespace {

using kernels::ActivationKind;

constexpr Input kStandardLstm[] = {kX, kW, kR, kB, kLengths, kH0, kC0, kPeepholes};
constexpr Input kStandardOther[] = {kX, kW, kR, kB, kLengths, kH0};
constexpr Input kLstmSequence[] = {
    kX,    kH0,     kC0,     kLengths,        kW, kR, kB, kPeepholes, kProjection,
    kMask, kWScale, kRScale, kProjectionScale};
constexpr Input kOtherSequence[] = {kX, kH0, kLengths, kW, kR, kB, kMask, kWScale, kRScale};
constexpr Input kLstmCell[] = {
    kX, kH0, kC0, kW, kR, kB, kPeepholes, kProjection, kWScale, kRScale, kProjectionScale};
constexpr Input kOtherCell[] = {kX, kH0, kW, kR, kB, kWScale, kRScale};

constexpr Op kOps[] = {
    {"LSTM", CellKind::kLstm, OpForm::kStandard, kStandardLstm},
    {"GRU", CellKind::kGru, OpForm::kStandard, kStandardOther},
    {"RNN", CellKind::kRnn, OpForm::kStandard, kStandardOther},
    {"LSTMSequence", CellKind::kLstm, OpForm::kSequence, kLstmSequence},
    {"GRUSequence", CellKind::kGru, OpForm::kSequence, kOtherSequence},
    {"RNNSequence", CellKind::kRnn, OpForm::kSequence, kOtherSequence},
    {"LSTMCell", CellKind::kLstm, OpForm::kCell, kLstmCell},
    {"GRUCell", CellKind::kGru, OpForm::kCell, kOtherCell},
    {"RNNCell", CellKind::kRnn, OpForm::kCell, kOtherCell},
};

struct NamedActivation {
  const char* name;
  int parameters;  // none, alpha, or alpha and beta
  kernels::Activation defaults;
};

constexpr NamedActivation kActivations[] = {
    {"Sigmoid", 0, {ActivationKind::kSigmoid, 0, 0}},
    {"Tanh", 0, {ActivationKind::kTanh, 0, 0}},
    {"Relu", 0, {ActivationKind::kRelu, 0, 0}},
    {"Softsign", 0, {ActivationKind::kSoftsign, 0, 0}},
    {"Softplus", 0, {ActivationKind::kSoftplus, 0, 0}},
    {"LeakyRelu", 1, {ActivationKind::kLeakyRelu, 0.01f, 0}},
    {"ThresholdedRelu", 1, {ActivationKind::kThresholdedRelu, 1, 0}},
    {"Elu", 1, {ActivationKind::kElu, 1, 0}},
    {"HardSigmoid", 2, {ActivationKind::kHardSigmoid, 0.2f, 0.5f}},
    {"Affine", 2, {ActivationKind::kAffine, 1, 0}},
    {"ScaledTanh", 2, {ActivationKind::kScaledTanh, 1, 1}},
};

std::string Lower(std::string text) {
  for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return text;
}

// The index of the attribute's value among `choices`; the first is the default.
size_t Choice(const Attributes& attributes, const char* name, const Strings& choices) {
  const std::string given = attributes.Get(name, choices[0]);
  std::string listed;
  for (size_t i = 0; i < choices.size(); ++i) {
    if (Lower(given) == choices[i]) return i;
    listed += (i ? ", " : "") + choices[i];
  }
  Fail("attribute ", name, " must be one of ", listed, ", but is ", Quoted(given));
}

const NamedActivation& FindActivation(const std::string& name) {
  std::string listed;
  for (const NamedActivation& known : kActivations) {
    if (Lower(name) == Lower(known.name)) return known;
    listed += Join(listed.empty() ? "" : ", ", known.name);
  }
  Fail("attribute activations must hold names from ", listed, ", but holds ", Quoted(name));
}

// "alpha" or "beta", in ONNX's spelling or OpenVINO's.
Floats ActivationParameters(const Attributes& attributes, const std::string& which) {
  const Floats onnx = attributes.Get<Floats>("activation_" + which);
  const Floats openvino = attributes.Get<Floats>("activations_" + which);
  if (!onnx.empty() && !openvino.empty() && onnx != openvino) {
    Fail("attributes activation_", which, " and activations_", which, " disagree");
  }
  return onnx.empty() ? openvino : onnx;
}

float ReadClip(const Op& op, const Attributes& attributes) {
  const float clip = attributes.Get<float>("clip", INFINITY);
  if (clip > 0) return clip;
  // ORT's own RNN clips to zero at 0 and not at all below; OpenVINO writes 0 for no clip.
  if (op.form == OpForm::kStandard && op.kind == CellKind::kRnn) return clip == 0 ? 0 : INFINITY;
  if (op.form != OpForm::kStandard && clip == 0) return INFINITY;
  Fail("attribute clip must be positive, but is ", clip);
}

void ReadActivations(Spec& spec, const Attributes& attributes) {
  const Strings usual = spec.op.kind == CellKind::kLstm  ? Strings{"Sigmoid", "Tanh", "Tanh"}
                        : spec.op.kind == CellKind::kGru ? Strings{"Sigmoid", "Tanh"}
                                                         : Strings{"Tanh"};
  const size_t each = usual.size();
  Strings names = attributes.Get<Strings>("activations");
  // OpenVINO lists one direction's activations, for both.
  const bool shared = names.empty() || (spec.op.form != OpForm::kStandard && names.size() == each);
  if (names.empty()) names = usual;
  // ONNX's default for RNN has two names, whatever the direction.
  if (spec.op.form == OpForm::kStandard && each == 1 && names.size() == 2) {
    names.resize(spec.directions);
  }
  if (!shared && names.size() != each * spec.directions) {
    Fail("attribute activations must hold ", each * spec.directions, " names, but holds ",
         names.size());
  }

  const Floats alphas = ActivationParameters(attributes, "alpha");
  const Floats betas = ActivationParameters(attributes, "beta");
  size_t next_alpha = 0, next_beta = 0;
  for (size_t d = 0; d < spec.directions; ++d) {
    if (shared) next_alpha = next_beta = 0;
    kernels::GateOptions& options = spec.options[d];
    options.clip = ReadClip(spec.op, attributes);
    options.input_forget = attributes.Get<int64_t>("input_forget") != 0;
    spec.usual_activations[d] = options.clip == INFINITY && !options.input_forget;
    kernels::Activation* const slots[] = {&options.f, &options.g, &options.h};
    for (size_t i = 0; i < each; ++i) {
      const NamedActivation& named = FindActivation(names[(shared ? 0 : d * each) + i]);
      *slots[i] = named.defaults;
      if (named.parameters > 0 && next_alpha < alphas.size())
        slots[i]->alpha = alphas[next_alpha++];
      if (named.parameters > 1 && next_beta < betas.size()) slots[i]->beta = betas[next_beta++];
      if (named.name != usual[i]) spec.usual_activations[d] = false;
    }
  }
}

// ORT's LSTM and GRU always clip their gates, to the largest float by default, and the code that
// also adds a bias takes NaN for too large. Some of its activations then compare NaN to get 0.
void TreatNonFinite(Spec& spec, NonFinite rule) {
  if (rule == NonFinite::kKeep) return;
  const CellKind kind = spec.op.kind;
  for (kernels::GateOptions& options : std::span(spec.options).first(spec.directions)) {
    if (kind != CellKind::kRnn) {
      options.clip = std::min(options.clip, FLT_MAX);
      options.clips_nan = rule == NonFinite::kAsOrtWithBias;
    }
    for (kernels::Activation* each : {&options.f, &options.g, &options.h}) {
      each->zeroes_nan = each->kind == ActivationKind::kThresholdedRelu ||
                         each->kind == ActivationKind::kHardSigmoid;
    }
    kernels::Activation& last = kind == CellKind::kLstm  ? options.h
                                : kind == CellKind::kGru ? options.g
                                                         : options.f;
    last.zeroes_nan |= last.kind == ActivationKind::kRelu;
  }
}

NonFinite ReadNonFinite(const Op& op, const Attributes& attributes, bool has_bias) {
  if (op.form == OpForm::kStandard) return has_bias ? NonFinite::kAsOrtWithBias : NonFinite::kAsOrt;
  return NonFinite(Choice(attributes, "non_finite", {"keep", "as_ort", "as_ort_with_bias"}));
}

void ReadGateOrder(Spec& spec, const Attributes& attributes) {
  if (spec.op.kind == CellKind::kRnn) return;
  const bool lstm = spec.op.kind == CellKind::kLstm;
  const std::string own = lstm ? "fico" : "zrh";
  const std::string order = Lower(attributes.Get<std::string>(
      "gate_order", lstm && spec.op.form == OpForm::kStandard ? "iofc" : own));
  if (!std::is_permutation(order.begin(), order.end(), own.begin(), own.end())) {
    Fail("attribute gate_order must order the gates ", own, ", but is ", Quoted(order));
  }
  for (size_t gate = 0; gate < own.size(); ++gate) spec.gate_blocks[gate] = order.find(own[gate]);
}

void ReadLayouts(Spec& spec, const Attributes& attributes) {
  const bool cell = spec.op.form == OpForm::kCell;
  Strings usual = {"NTI", "NDH", "NDTH"};
  if (cell) usual = {"NI", "NH", ""};
  if (spec.op.form == OpForm::kStandard) {
    const int64_t layout = attributes.Get<int64_t>("layout");
    if (layout != 0 && layout != 1) Fail("attribute layout must be 0 or 1, but is ", layout);
    usual = layout ? Strings{"NTI", "NDH", "NTDH"} : Strings{"TNI", "DNH", "TDNH"};
  }
  // An axis that can only have size one may be left out.
  const std::string d = spec.directions == 2 ? "D" : "", t = cell ? "" : "T";
  const auto read = [&](const char* name, const std::string& fallback, const std::string& required,
                        const char* optional, bool output) {
    return Layout(name, attributes.Get(name, fallback), required, optional, output);
  };
  spec.x_layout = read("x_layout", usual[0], t + "I", "N", false);
  spec.state_layout = read("state_layout", usual[1], d + "H", "ND", false);
  spec.final_layout = read("final_state_layout", spec.state_layout.text(), d + "H", "ND", true);
  if (cell) return;
  spec.y_layout = read("y_layout", usual[2], d + "TH", "ND", true);
  spec.mask_layout = read("mask_layout", "NT", "T", "N", false);
}

// An attribute that belongs to another op is a mistake, never something to ignore.
void RefuseForeignAttributes(const Op& op, const Attributes& attributes) {
  const bool sequence = op.form == OpForm::kSequence;
  const std::pair<const char*, bool> belongs[] = {
      {"layout", op.form == OpForm::kStandard},
      {"input_forget", op.kind == CellKind::kLstm},
      {"linear_before_reset", op.kind == CellKind::kGru},
      {"gate_order", op.kind != CellKind::kRnn},
      {"non_finite", op.form != OpForm::kStandard},
      {"y_layout", sequence},
      {"mask_layout", sequence},
      {"masked_output", sequence},
      {"empty_rows", sequence},
      {"reverse_y", sequence},
  };
  for (const auto& [name, allowed] : belongs) {
    if (!allowed && attributes.Has(name)) Fail(op.name, " has no attribute ", name);
  }
}

}  // namespace

std::span<const Op> RecurrentOps() { return kOps; }

const Op* FindRecurrentOp(const std::string& name) {
  for (const Op& op : kOps) {
    if (name == op.name) return &op;
  }
  return nullptr;
}

Spec::Spec(const Op& given, const Attributes& attributes, bool has_bias) : op(given) {
  attributes.CheckFormatVersion();
  RefuseForeignAttributes(op, attributes);
  if (const auto size = attributes.Find<int64_t>("hidden_size")) {
    if (*size <= 0) Fail("attribute hidden_size must be positive, but is ", *size);
    hidden_size = *size;
  }
  const size_t direction =
      Choice(attributes, "direction",
             op.form == OpForm::kCell ? Strings{"forward", "reverse"}
                                      : Strings{"forward", "reverse", "bidirectional"});
  reverse = direction == 1;
  directions = direction == 2 ? 2 : 1;
  linear_before_reset = attributes.Get<int64_t>("linear_before_reset") != 0;
  split_bias = attributes.Get<int64_t>("split_bias", op.form == OpForm::kStandard) != 0;
  broadcast_rows = attributes.Get<int64_t>("broadcast_rows") != 0;
  reverse_y = attributes.Get<int64_t>("reverse_y") != 0;
  empty_rows_keep_state = Choice(attributes, "empty_rows", {"zero", "initial"}) == 1;
  masked_output = MaskedOutput(Choice(attributes, "masked_output", {"zero", "previous", "state"}));
  ReadActivations(*this, attributes);
  TreatNonFinite(*this, ReadNonFinite(op, attributes, has_bias));
  ReadGateOrder(*this, attributes);
  ReadLayouts(*this, attributes);
}

std::string Spec::Label(Input input) const {
  // Ours, then ONNX's: a rewritten node's error must make sense to the author of the original.
  static constexpr const char* kNames[kInputCount][2] = {{"X"},
                                                         {"H0", "initial_h"},
                                                         {"C0", "initial_c"},
                                                         {"lengths", "sequence_lens"},
                                                         {"W"},
                                                         {"R"},
                                                         {"B"},
                                                         {"P"},
                                                         {"projection"},
                                                         {"mask"},
                                                         {"W_scale"},
                                                         {"R_scale"},
                                                         {"projection_scale"}};
  const auto [own, onnx] = kNames[input];
  const std::string label = !onnx                          ? own
                            : op.form == OpForm::kStandard ? onnx
                                                           : Join(own, " / ", onnx);
  const std::string& tensor = tensor_names[input];
  const bool repeats = tensor.empty() || tensor == own || (onnx && tensor == onnx);
  return Join("input ", label, repeats ? "" : " (" + Quoted(tensor) + ")");
}

}  // namespace ort_recurrent
