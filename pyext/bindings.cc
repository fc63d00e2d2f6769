// The recurrent layers on NumPy arrays. kernels.py gives them their Python interface.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <map>

#include "arrays.h"
#include "base/limits.h"
#include "lender.h"
#include "rnn/layer.h"
#include "stepper.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

// Contiguous, aligned arrays in the order of the op's inputs.
using Arrays = std::vector<std::optional<py::array>>;

Inputs Describe(const Op& op, const Arrays& arrays) {
  Inputs inputs;
  for (size_t i = 0; i < std::min(arrays.size(), op.inputs.size()); ++i) {
    if (!arrays[i]) continue;
    const py::array& array = *arrays[i];
    if (!(array.flags() & py::array::c_style)) throw py::value_error("arrays must be contiguous");
    const Tensor tensor = TensorOf(array);
    if (!tensor || tensor.type == DataType::kUint8) {
      throw py::type_error(
          Join("arrays of ", std::string(py::str(array.dtype())), " are not supported"));
    }
    inputs[op.inputs[i]] = tensor;
  }
  return inputs;
}

class ArrayOutputs final : public Outputs {
 public:
  explicit ArrayOutputs(py::dtype dtype) : dtype_(std::move(dtype)) {}

  void* Allocate(size_t, DataType, Dims dims) override {
    const py::gil_scoped_acquire gil;
    return arrays.emplace_back(dtype_, std::vector<py::ssize_t>(dims.begin(), dims.end()))
        .mutable_data();
  }

  std::vector<py::array> arrays;

 private:
  py::dtype dtype_;
};

using AttributeMap = std::map<std::string, Attribute>;

Spec MakeSpec(const std::string& name, const AttributeMap& given) {
  const Op* op = FindRecurrentOp(name);
  if (!op) throw py::value_error("there is no op " + name);
  return {*op, Attributes([&](const std::string& key) -> std::optional<Attribute> {
            const auto found = given.find(key);
            return found == given.end() ? std::nullopt : std::optional(found->second);
          })};
}

std::unique_ptr<Layer> MakeLayer(const std::string& op, const AttributeMap& attributes,
                                 const Arrays& weights) {
  auto layer = std::make_unique<Layer>(MakeSpec(op, attributes));
  const Inputs constants = Describe(layer->spec().op, weights);
  const py::gil_scoped_release no_gil;
  layer->PackConstants(constants, {});
  return layer;
}

std::vector<py::array> RunLayer(const Layer& layer, const Arrays& arrays) {
  const Inputs inputs = Describe(layer.spec().op, arrays);
  if (!inputs[kX]) throw py::value_error("input X is missing");
  ArrayOutputs outputs(arrays[0]->dtype());
  {
    const py::gil_scoped_release no_gil;
    layer.Run(inputs, outputs, nullptr);
  }
  return std::move(outputs.arrays);
}

void BindLimits(py::module_& module) {
  module.attr("MAX_INSTRUCTIONS") = kMaxInstructions;
  module.attr("MAX_TASKS") = kMaxTasks;
  module.attr("MAX_PIECES") = kMaxPieces;
  module.attr("MAX_RANK") = kMaxRank;
  module.attr("MAX_NESTING") = kMaxNesting;
  module.attr("MAX_GUARDS") = kMaxGuards;
  module.attr("MAX_KEYED_COUNT") = kMaxKeyedCount;
  module.attr("MAX_KNOWN_COUNT") = kMaxKnownCount;
  module.attr("MAX_WINDOW_SETTING") = kMaxWindowSetting;
  module.attr("MAX_EXTENT") = kMaxExtent;
  module.attr("MAX_INT8_DEPTH") = kMaxInt8Depth;
  module.attr("MAX_LAYOUT_LETTERS") = kMaxLayoutLetters;
}

}  // namespace
}  // namespace ort_recurrent

PYBIND11_MODULE(_core, module) {
  using namespace ort_recurrent;
  module.def("cpu_target", [] { return kernels::ThisCpu().target_name; });
  module.def("supported_targets", kernels::SupportedTargets);
  module.def("check_attributes", [](const std::string& op, const AttributeMap& attributes) {
    MakeSpec(op, attributes);
  });
  BindLimits(module);
  py::class_<Layer>(module, "Layer").def(py::init(&MakeLayer)).def("run", &RunLayer);
  BindStepper(module);
  BindLender(module);
}
