// TensorIterator as an ORT op.
#include <fstream>

#include "ort/custom_op.h"
#include "ort/lending.h"

namespace ort_recurrent::ort {
namespace {

// The command line sets these. The first is a file to append the plans to. The others, if they are
// there at all, ask for them after each pass, and to start with the plan that one size ends up
// with.
constexpr char kTraceFileEntry[] = "ort_recurrent.trace_file";
constexpr char kTracePassesEntry[] = "ort_recurrent.trace_passes";
constexpr char kTraceExactEntry[] = "ort_recurrent.trace_exact";

// A trace that is written when its session ends.
class TraceFile {
 public:
  TraceFile(std::string path, const NodeInfo& node)
      : trace(node.SessionSetting(kTracePassesEntry).has_value()),
        path_(std::move(path)),
        node_(node.Label()) {}

  ~TraceFile() {
    try {
      std::ofstream(path_, std::ios::app) << trace.JsonLines(node_);
    } catch (const std::bad_alloc&) {
      // The host must not abort for want of a trace.
    }
  }

  program::Trace trace;

 private:
  std::string path_, node_;
};

class IteratorKernel final : public Kernel {
 public:
  IteratorKernel(const char* name, const NodeInfo& node)
      : iterator_(node.attributes(), node.Constants(), node.output_count()) {
    node_.iterator = &iterator_;
    node_.subject = node.Subject(name);
    program::FreeAxes free_axes;
    for (const size_t input : iterator_.run_time_inputs()) {
      const bool is_given = !node_.input_names.emplace_back(node.InputName(input)).empty();
      node_.constants.push_back(is_given ? node.Constant(input) : Tensor{});
      free_axes.push_back(is_given ? node.FreeAxes(input) : std::vector<size_t>{});
    }
    for (size_t i = 0; i < node.output_count(); ++i)
      node_.output_names.push_back(node.OutputName(i));
    if (!node.SessionSetting(kTraceExactEntry)) iterator_.ExpectToVary(std::move(free_axes));
    if (const std::optional<std::string> path = node.SessionSetting(kTraceFileEntry)) {
      trace_file_ = std::make_unique<TraceFile>(*path, node);
      iterator_.TraceInto(trace_file_->trace);
    }
    NodeWatch::Note(node_);
  }

  void Compute(Call& call) const override {
    std::vector<Tensor> inputs;
    inputs.reserve(iterator_.run_time_inputs().size());
    for (const size_t input : iterator_.run_time_inputs()) inputs.push_back(call.Input(input));
    if (TryRunOnLoans(iterator_, inputs, node_.output_names, call)) return;
    NodeWatch::Note(node_);
    iterator_.Run(inputs, call, &call);
  }

 private:
  std::unique_ptr<TraceFile> trace_file_;  // it outlives the plans
  program::TensorIterator iterator_;
  ProgramNode node_;
};

}  // namespace

// A shape function could not leave a rank unknown, so there is none, and ORT takes the outputs'
// types from the schema or from the model. Version 1 models need not declare them. Hence two names
// for one kernel: with float32 outputs, and with those that the model declares.
std::vector<Schema> IteratorSchemas() {
  const auto make_kernel = [](const char* name, const NodeInfo& node) -> std::unique_ptr<Kernel> {
    return std::make_unique<IteratorKernel>(name, node);
  };
  const Parameter any{INPUT_OUTPUT_VARIADIC};
  const Parameter floats{INPUT_OUTPUT_VARIADIC, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT};
  return {{"TensorIterator", make_kernel, {any}, {floats}},
          {"TypedTensorIterator", make_kernel, {any}, {any}}};
}

}  // namespace ort_recurrent::ort
