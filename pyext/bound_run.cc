#include "bound_run.h"

#include <algorithm>

#include "arrays.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

Strings NamesOf(const Buffers& buffers) {
  Strings names;
  for (const auto& [name, array] : buffers) names.push_back(name);
  return names;
}

std::vector<Tensor> TensorsOf(const Buffers& buffers) {
  std::vector<Tensor> tensors;
  for (const auto& [name, array] : buffers) tensors.push_back(TensorOf(array));
  return tensors;
}

}  // namespace

BoundRun::BoundRun(py::object run, Buffers inputs, Buffers outputs, bool has_threads)
    : run_(std::move(run)),
      input_arrays_(std::move(inputs)),
      output_arrays_(std::move(outputs)),
      inputs_(TensorsOf(input_arrays_)),
      outputs_(TensorsOf(output_arrays_)),
      has_threads_(has_threads),
      is_to_watch_(!outputs_.empty()) {}

bool BoundRun::TryRun() {
  if (direct_) {
    const py::gil_scoped_release unlocked;
    try {
      direct_->Run(inputs_, *this);
    } catch (const std::exception&) {
      return false;
    }
  } else if (is_to_watch_) {
    RunAndWatch();
  } else {
    run_();
  }
  return true;
}

void BoundRun::RunAndWatch() {
  is_to_watch_ = false;
  const ort::NodeWatch watch;
  run_();
  direct_ = ort::DirectCall::Of(watch.only(), NamesOf(input_arrays_), NamesOf(output_arrays_));
  try {
    if (direct_ && has_threads_ && direct_->IsWorthThreads(inputs_)) direct_.reset();
  } catch (const std::exception&) {
    direct_.reset();
  }
}

void* BoundRun::Allocate(size_t index, DataType type, Dims dims) {
  const Tensor& output = outputs_[index];
  if (output.type != type || !std::ranges::equal(output.dims, dims))
    Fail("output ", index, " does not fit its buffer");
  return const_cast<void*>(output.data);
}

}  // namespace ort_recurrent
