// libFuzzer's way into the checks of attributes, shapes and programs. Each choice is usually a
// sensible one, so that most inputs get past the first check and many reach the kernels.
#include <fuzzer/FuzzedDataProvider.h>

#include <algorithm>
#include <typeinfo>

#include "program/tensor_iterator.h"
#include "rnn/layer.h"
#include "support.h"

namespace ort_recurrent::testing {
namespace {

class Fuzzer : public FuzzedDataProvider {
 public:
  using FuzzedDataProvider::FuzzedDataProvider;

  int64_t Below(size_t bound) {
    return bound ? ConsumeIntegralInRange<int64_t>(0, int64_t(bound) - 1) : 0;
  }
  bool Rarely() { return ConsumeIntegral<uint8_t>() > 249; }

  template <class T>
  T Pick(std::initializer_list<T> options) {
    return options.begin()[Below(options.size())];
  }

  int64_t Usually(int64_t sensible) {
    if (!Rarely()) return sensible;
    return Pick<int64_t>({-1, 0, 1, 2, -2, 9, sensible + 1, INT32_MAX, int64_t{1} << 31,
                          int64_t{1} << 47, int64_t{1} << 62, INT64_MAX, INT64_MIN,
                          -(int64_t{1} << 47)});
  }

  int64_t Size() { return Pick<int64_t>({2, 1, 3, 0, 4, 17}); }

  int64_t Small() { return std::max(Usually(1 + Below(3)), -INT64_MAX); }

  OwnedTensor MakeTensor(DataType type, Ints dims) {
    if (Rarely()) type = DataType(Pick({1, 3, 5, 6, 7, 9, 10, 11, 16, 0}));
    if (Rarely()) dims.resize(size_t(Below(10)), 1);
    for (int64_t& dim : dims) dim = Rarely() ? Size() : dim;
    // An empty tensor may claim any other sizes.
    if (dims.size() > 1 && Rarely()) {
      const size_t at = size_t(Below(dims.size()));
      dims[at] = 0;
      dims[(at + 1) % dims.size()] = Pick<int64_t>({5, int64_t{1} << 31, int64_t{1} << 47});
    }
    double count = 1;
    for (const int64_t dim : dims) count *= double(dim);
    if (type == DataType::kAbsent || count > 20000) return {};
    OwnedTensor tensor(type, dims);
    if (type == DataType::kInt32 || type == DataType::kInt64) {
      for (size_t i = 0; i < std::min<size_t>(tensor.count, 4); ++i) {
        const int64_t value = Usually(Below(3));
        if (type == DataType::kInt32) tensor.As<int32_t>()[i] = int32_t(value);
        if (type == DataType::kInt64) tensor.As<int64_t>()[i] = value;
      }
    } else {
      std::ranges::fill(tensor.bytes, std::byte(Pick({0x3c, 0, 1, 0xff, 0x7f, 0x80, 0xbf})));
    }
    return tensor;
  }

  std::string LayoutText(const std::string& letters) {
    std::string text = letters;
    for (size_t i = text.size(); i > 1; --i) std::swap(text[i - 1], text[i - 1 - size_t(Below(i))]);
    if (Below(4) == 3) text.insert(size_t(Below(text.size())), Pick({"1", "(", "()", "N"}));
    if (Below(4) == 3) text = "(" + text.insert(size_t(Below(text.size() + 1)), ")");
    if (Below(8) == 7) text.erase(size_t(Below(text.size())), 1);
    return text;
  }

  void AddRecurrentAttributes(AttributeMap& map, const std::string& prefix, bool cell) {
    const auto maybe = [&](const char* name, const auto& make) {
      if (Below(6) == 5) map[prefix + name] = Rarely() ? Attribute(Floats{1}) : Attribute(make());
    };
    const auto text = [&](std::initializer_list<const char*> options) {
      return Rarely() ? ConsumeRandomLengthString(8) : std::string(Pick(options));
    };
    for (const char* flag : {"linear_before_reset", "input_forget", "split_bias", "broadcast_rows",
                             "reverse_y", "layout"}) {
      maybe(flag, [&] { return Usually(1); });
    }
    maybe("direction", [&] { return text({"bidirectional", "reverse"}); });
    maybe("hidden_size", [&] { return Usually(2); });
    maybe("clip", [&] { return ConsumeFloatingPoint<float>(); });
    maybe("activations",
          [&] { return Strings(size_t(Below(7)), text({"Elu", "Affine", "softplus"})); });
    maybe("activation_alpha", [&] { return Floats(size_t(Below(4)), 0.5f); });
    maybe("gate_order", [&] { return text({"ifco", "rzh"}); });
    maybe("empty_rows", [&] { return text({"initial"}); });
    maybe("masked_output", [&] { return text({"previous", "state"}); });
    maybe("x_layout", [&] { return LayoutText(cell ? "NI" : "TNI"); });
    maybe("state_layout", [&] { return LayoutText("DNH"); });
    maybe("final_state_layout", [&] { return LayoutText("DNH"); });
    maybe("y_layout", [&] { return LayoutText("TDNH"); });
    maybe("mask_layout", [&] { return LayoutText("TN"); });
  }

  // In the op's order.
  std::vector<OwnedTensor> RecurrentInputs(const Spec& spec, DataType type) {
    const bool cell = spec.op.form == OpForm::kCell,
               projects = Below(4) == 3 && spec.op.inputs.size() > 10;
    const int64_t steps = cell ? 1 : Size(), rows = Size(), inputs = Size(), hidden = Size();
    const int64_t d = int64_t(spec.directions), state = projects ? Size() : hidden;
    const int64_t width = int64_t(spec.gates()) * hidden;
    const DataType matrix =
        Below(4) == 3
            ? Pick({DataType::kInt8, DataType::kInt16, DataType::kFloat16, DataType::kBFloat16})
            : type;
    const auto laid_out = [&](DataType element, const Layout& layout, int64_t features) {
      const Layout::Shape shape =
          layout.ShapeOf({steps, d, spec.broadcast_rows && Below(2) ? 1 : rows, features, 1});
      return MakeTensor(element, {Dims(shape).begin(), Dims(shape).end()});
    };
    const auto weights = [&](DataType element, Ints dims) {
      if (!cell) dims.insert(dims.begin(), d);
      return MakeTensor(element, dims);
    };
    std::vector<OwnedTensor> tensors;
    for (const Input input : spec.op.inputs) {
      const bool needed =
          input == kX || input == kW || input == kR || (input == kProjection && projects) ||
          (input >= kWScale && IsQuantized(matrix) && (input != kProjectionScale || projects));
      const bool optional = input != kProjection && input < kWScale;
      OwnedTensor& tensor = tensors.emplace_back();
      if (!needed && !(optional ? Below(2) : Rarely())) continue;
      const int64_t bias = spec.split_bias ? 2 * width : width + spec.linear_before_reset * hidden;
      tensor = input == kX    ? laid_out(type, spec.x_layout, inputs)
               : input <= kC0 ? laid_out(type, spec.state_layout, input == kH0 ? state : hidden)
               : input == kLengths ? MakeTensor(Pick({DataType::kInt32, DataType::kInt64}), {rows})
               : input <= kR       ? weights(matrix, {width, input == kW ? inputs : state})
               : input <= kPeepholes  ? weights(type, {input == kB ? bias : 3 * hidden})
               : input == kProjection ? weights(matrix, {state, hidden})
               : input == kMask
                   ? laid_out(DataType::kBool, spec.mask_layout, 1)
                   : weights(DataType::kFloat32, {input == kProjectionScale ? state : width});
    }
    return tensors;
  }

  void RunLayer() {
    const Op& op = RecurrentOps()[size_t(Below(RecurrentOps().size()))];
    AttributeMap map;
    AddRecurrentAttributes(map, "", op.form == OpForm::kCell);
    Layer layer(Spec(op, AttributesOf(map)));
    const auto tensors = RecurrentInputs(
        layer.spec(), Pick({DataType::kFloat32, DataType::kFloat64, DataType::kFloat16}));
    Inputs inputs;
    for (size_t i = 0; i < tensors.size(); ++i) inputs[op.inputs[i]] = tensors[i];
    std::array<bool, kInputCount> varying{};
    varying[Pick({kX, kW, kB})] = true;
    layer.PackConstants(inputs, varying);
    OwnedOutputs outputs;
    layer.Run(inputs, outputs, &pool_);
  }

  void RunProgram() {
    AttributeMap map;
    std::vector<OwnedTensor> tensors;
    int64_t common = Size();
    const auto shape = [&] {
      Ints dims(size_t(Below(5)), common);
      for (int64_t& dim : dims) dim = Below(4) == 3 ? Size() : dim;
      return dims;
    };
    for (int64_t count = 1 + Below(4); count > 0; --count) {
      tensors.push_back(MakeTensor(
          Below(6) == 5 ? Pick({DataType::kInt64, DataType::kBool}) : DataType::kFloat32, shape()));
    }
    const size_t data_inputs = tensors.size();

    // Instructions that need constants find them among the inputs.
    const Op& op = RecurrentOps()[3 + size_t(Below(6))];
    AttributeMap own;
    size_t recurrent_at = 0;
    if (Below(4) == 3) {
      AddRecurrentAttributes(own, "", op.form == OpForm::kCell);
      recurrent_at = tensors.size();
      for (OwnedTensor& t : RecurrentInputs(Spec(op, AttributesOf(own)), DataType::kFloat32))
        tensors.push_back(std::move(t));
    }
    const int64_t linear_at = int64_t(tensors.size()), columns = Size();
    const bool quantized = Below(2);
    tensors.push_back(
        MakeTensor(quantized ? Pick({DataType::kInt8, DataType::kInt16}) : DataType::kFloat32,
                   {columns, common}));
    tensors.push_back(MakeTensor(DataType::kFloat32, {columns}));

    const int64_t filters_at = int64_t(tensors.size()), groups = Pick<int64_t>({1, common, 2});
    Ints filter_shape = {Below(2) ? common : groups * Size(), Below(2) ? 1 : common, 1 + Below(3)};
    if (Below(2)) filter_shape.push_back(1 + Below(3));
    tensors.push_back(MakeTensor(DataType::kFloat32, filter_shape));

    Ints live;
    for (size_t i = 0; i < data_inputs; ++i) live.push_back(int64_t(i));
    const auto any = [&] { return Usually(live[live.size() - 1 - size_t(Below(live.size()))]); };
    const auto axis = [&] { return Usually(Pick<int64_t>({0, -1, 1, 2})); };
    Strings names;
    Ints all_operands, all_integers;
    int64_t registers = int64_t(tensors.size());
    for (int64_t count = Below(10); count > 0; --count) {
      std::string name = Pick({"Add",
                               "Tanh",
                               "Quantize",
                               "QuantizationScale",
                               "Where",
                               "Pow",
                               "Log",
                               "Slice",
                               "Transpose",
                               "Squeeze",
                               "Unsqueeze",
                               "Reshape",
                               "Expand",
                               "Concat",
                               "Gather",
                               "Linear",
                               "IntegerLinear",
                               "FirstStep",
                               "Fail",
                               "MatMul",
                               "ReduceMean",
                               "ReduceMax",
                               op.name,
                               "Relu",
                               "PRelu",
                               "Mod",
                               "Div",
                               "Less",
                               "Cast",
                               "Shape",
                               "Range",
                               "Choose",
                               "Pad",
                               "Window",
                               "LayerNorm",
                               "Conv",
                               "ConvTranspose",
                               "MaxPool",
                               "AveragePool",
                               "ArgMax",
                               "ArgMin",
                               "Put",
                               "CumSum",
                               "GatherElements",
                               "RepairProduct",
                               "RepairFourier",
                               "Loop",
                               "GridSample",
                               "Resize",
                               "Softmax",
                               "LogSoftmax",
                               "Scatter",
                               "QuantizedLinear",
                               "LinearAttention",
                               "CausalConv"});
      const auto is_one_of = [&](std::initializer_list<std::string> names) {
        return std::ranges::count(names, name) > 0;
      };
      Ints operands = {any()}, integers;
      size_t results = 1;
      if (is_one_of({"Where", "Range", "Choose", "Put", "Quantize", "Scatter"}))
        operands = {any(), any(), any()};
      if (is_one_of({"Add", "QuantizationScale", "Pow", "Concat", "Gather", "MatMul", "PRelu",
                     "Mod", "Div", "Less", "GatherElements", "Loop", "GridSample", "Resize"}))
        operands.push_back(any());
      while (is_one_of({"Slice", "Pad", "LayerNorm", "Reshape", "Concat"}) && Below(4) == 3)
        operands.push_back(any());
      if (name == "Linear")
        operands = {any(), Usually(linear_at), Usually(linear_at + 1),
                    Usually(quantized ? linear_at + 1 : -1)};
      if (name == "IntegerLinear") operands = {any(), Usually(linear_at)};
      if (name == "QuantizedLinear")
        operands = {any(), any(), any(), Usually(linear_at), Usually(-1), Usually(linear_at + 1)};
      if (is_one_of({"LinearAttention", "CausalConv"})) {
        for (int64_t more = name == "CausalConv" ? 3 : 5; more > 0; --more)
          operands.push_back(Below(4) ? any() : -1);
        results = 2;
      }
      if (name.starts_with("Repair"))
        operands = {any(), any(), Usually(name == "RepairProduct" ? linear_at : linear_at + 1)};
      if (name == "Slice")
        integers = {axis(), Usually(Below(7) - 3), Usually(Below(7) - 3),
                    Usually(Pick({1, -1, 2}))};
      if (is_one_of({"Reshape", "Expand"})) {
        for (int64_t rank = Below(4); rank > 0; --rank) {
          const int64_t kind = Pick({0, -1, -1, -2, -3});
          integers.insert(integers.end(),
                          {Usually(kind), kind == -1 ? Usually(Below(2) ? -1 : Size()) : axis()});
        }
      } else if (name == "Cast") {
        integers = {Usually(Pick({7, 1, 6, 9}))};
      } else if (name == "Pad") {
        integers = {Usually(Below(4))};
        for (int64_t more = Below(3); more > 0; --more) {
          integers.insert(integers.end(), {axis(), Usually(Below(5) - 1), Usually(Below(5) - 1)});
        }
      } else if (is_one_of({"ArgMax", "ArgMin"})) {
        integers = {axis(), Below(2), Below(2)};
      } else if (name == "Loop") {
        integers = {Usually(1)};
        const AttributeMap inner = {{"instructions", Strings{Pick({"Add", "MatMul", "Gather"})}},
                                    {"operands", Ints{2, 0, 1}},
                                    {"integers", Ints{1, 0}},
                                    {"floats", Floats(2)},
                                    {"max_steps", int64_t{100}},
                                    {"sliced_inputs", Ints{0, axis(), 0, -1, 1, 1, Below(2)}},
                                    {"back_edges", Ints{1, Usually(2)}}};
        const std::string prefix = Join("i", names.size(), "_");
        for (const auto& [key, value] : inner) map[prefix + key] = value;
        if (Below(4) == 3) {
          map.erase(prefix + "sliced_inputs");
          map[prefix + "step_count"] = Usually(0);
        }
        if (Below(2)) map[prefix + "continue_while"] = Usually(Below(3));
        const bool joins = Below(2);
        map[prefix + (joins ? "concatenated_outputs" : "state_outputs")] =
            joins ? Ints{0, 2, axis(), 1, 1} : Ints{0, 0};
      } else if (name == "RepairFourier") {
        integers = {Usually(1 + Below(2)), Usually(1 + Below(2)), Below(2)};
      } else if (name == "GridSample") {
        integers = {Usually(Below(3)), Usually(Below(3)), Below(2)};
      } else if (name == "Resize") {
        integers = {Usually(Below(2)), Usually(Below(6)), Usually(Below(5))};
      } else if (is_one_of({"LinearAttention", "CausalConv"})) {
        integers = {Small(), Usually(1)};
      } else if (name == "Window") {
        integers = {axis(), Small(), Small(), Small()};
      } else if (is_one_of({"Conv", "ConvTranspose", "MaxPool", "AveragePool"})) {
        const bool pools = name.ends_with("Pool");
        if (!pools) operands = {any(), Usually(filters_at), Usually(Below(2) ? -1 : linear_at + 1)};
        integers = pools ? Ints{Below(2), Below(3)} : Ints{Usually(groups)};
        integers.push_back(Usually(Pick({0, 0, 0, 1, 2})));
        for (int axes = 0; axes < 2; ++axes) {
          if (pools) integers.push_back(Small());
          integers.insert(integers.end(), {Small(), Small(), Small() - 1, Usually(Below(4) - 1)});
        }
      } else if (name != "Slice") {
        for (int64_t more = Below(4); more > 0; --more) integers.push_back(axis());
      }
      if (name == op.name) {
        operands.clear();
        for (size_t i = recurrent_at; recurrent_at && i < size_t(linear_at); ++i) {
          const bool absent = tensors[i].type == DataType::kAbsent;
          operands.push_back(Below(8) == 7 ? any() : absent ? -1 : int64_t(i));
        }
        for (const auto& [key, value] : own) map[Join("i", names.size(), "_", key)] = value;
        results = op.output_count();
      }
      names.push_back(name);
      for (auto [all, some] : {std::pair{&all_operands, &operands}, {&all_integers, &integers}}) {
        all->push_back(Usually(int64_t(some->size())));
        all->insert(all->end(), some->begin(), some->end());
      }
      while (results--) live.push_back(registers++);
    }

    Ints sliced, edges, keyed, input_types(tensors.size(), 1), output_types;
    for (int64_t i = 0; i < int64_t(data_inputs); ++i) {
      const int64_t port = Below(4), back = Below(2);
      if (Below(2)) input_types[size_t(i)] = Usually(int64_t(tensors[size_t(i)].type));
      if (port == 3 && Below(2)) keyed.push_back(Usually(i));
      if (port == 1)
        sliced.insert(sliced.end(), {Usually(i), axis(), Usually(-back), Usually(back - 1),
                                     Usually(1 - 2 * back), Usually(1), Usually(Below(2))});
      if (port == 3 && Below(4) == 0) sliced.insert(sliced.end(), {i, Usually(0), 0, -1, 1, 1, 0});
      if (port == 2) edges.insert(edges.end(), {Usually(i), any()});
    }
    const size_t output_count = size_t(1 + Below(3));
    Ints concatenated, last, states;
    for (int64_t i = 0; i < int64_t(output_count); ++i) {
      const int64_t kind = Below(3);
      output_types.push_back(Usually(Pick({1, 1, 1, 7, 6, 9})));
      if (kind == 0)
        concatenated.insert(concatenated.end(),
                            {Usually(i), any(), axis(), Usually(Pick({1, -1})), Usually(Below(2))});
      if (kind == 1) last.insert(last.end(), {Usually(i), any()});
      if (kind == 2) states.insert(states.end(), {Usually(i), Usually(0)});
    }
    map.insert({{"instructions", names},
                {"max_steps", int64_t{100}},  // an empty input may validly ask for billions
                {"input_types", input_types},
                {"output_types", output_types},
                {"keyed_inputs", keyed},
                {"operands", all_operands},
                {"integers", all_integers},
                {"floats", Floats(2 * names.size(), 1)},
                {"sliced_inputs", sliced},
                {"back_edges", edges},
                {"concatenated_outputs", concatenated},
                {"last_outputs", last},
                {"state_outputs", states}});

    if (Below(4) == 3) map["continue_while"] = any();
    if (Below(8) == 7) {
      if (!Rarely()) map.erase("sliced_inputs");
      map["step_count"] = linear_at + 1;
      tensors[size_t(linear_at + 1)] = {DataType::kInt64, {}};
      *tensors[size_t(linear_at + 1)].As<int64_t>() = Usually(Below(100) - 2);
    }

    std::vector<Tensor> constants(tensors.begin(), tensors.end());
    for (size_t i = 0; i < data_inputs; ++i) constants[i] = Below(3) == 2 ? constants[i] : Tensor{};
    const program::TensorIterator iterator(AttributesOf(map), constants, output_count);
    if (Below(2)) iterator.ExpectToVary({iterator.run_time_inputs().size(), {size_t(Below(4))}});
    for (int64_t calls = 4 - Below(4); calls > 0; --calls) {
      RunOrRefuse(iterator, tensors);
      const int64_t old_size = Below(2) ? Size() : common, new_size = Below(2) ? Below(40) : Size();
      if (old_size == common) common = new_size;
      for (size_t i = 0; i < data_inputs; ++i) {
        if (constants[i]) continue;
        Ints dims = tensors[i].dims;
        std::ranges::replace(dims, old_size, new_size);
        tensors[i] = MakeTensor(tensors[i].type, dims);
      }
    }
  }

 private:
  void RunOrRefuse(const program::TensorIterator& iterator, std::span<const OwnedTensor> tensors) {
    std::vector<Tensor> inputs;
    for (const size_t input : iterator.run_time_inputs()) inputs.push_back(tensors[input]);
    OwnedOutputs outputs;
    try {
      iterator.Run(inputs, outputs, &pool_);
    } catch (const std::invalid_argument&) {
      // The next sizes may suit it.
    }
  }

  Pool pool_{1};
};

}  // namespace
}  // namespace ort_recurrent::testing

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  ort_recurrent::testing::Fuzzer fuzzer(data, size);
  try {
    fuzzer.Below(3) ? fuzzer.RunProgram() : fuzzer.RunLayer();
  } catch (const std::exception& error) {
    // A refusal is a right answer, but a plain logic_error is the planner's own mistake.
    if (typeid(error) == typeid(std::logic_error)) throw;
  }
  return 0;
}
