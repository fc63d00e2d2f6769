#include "bound_run.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

std::vector<const void*> PointersTo(const BoundRun::Addresses& addresses) {
  std::vector<const void*> pointers;
  for (const uintptr_t address : addresses) pointers.push_back(reinterpret_cast<void*>(address));
  return pointers;
}

}  // namespace

BoundRun::BoundRun(py::object run, uintptr_t replay_api, const Addresses& inputs,
                   const Addresses& outputs, bool has_threads)
    : run_(std::move(run)),
      api_(reinterpret_cast<const ReplayApi*>(replay_api)),
      inputs_(PointersTo(inputs)),
      outputs_(PointersTo(outputs)),
      has_threads_(has_threads) {}

BoundRun::~BoundRun() {
  if (replay_) api_->release(replay_);
}

bool BoundRun::TryRun() {
  if (replay_) {
    const py::gil_scoped_release unlocked;
    return api_->run(replay_);
  }
  if (!api_ || has_recorded_) return TryThroughOrt();
  has_recorded_ = true;
  const auto stop = [&] {
    replay_ = api_->stop_recording({inputs_.data(), inputs_.size()},
                                   {outputs_.data(), outputs_.size()}, has_threads_);
  };
  api_->start_recording();
  try {
    const bool has_run = TryThroughOrt();
    stop();
    return has_run;
  } catch (...) {
    stop();
    throw;
  }
}

bool BoundRun::TryThroughOrt() {
  try {
    run_();
    return true;
  } catch (py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return false;
  }
}

}  // namespace ort_recurrent
