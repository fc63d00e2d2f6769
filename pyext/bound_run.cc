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
  if (api_ && !has_recorded_) {
    RunAndRecord();
  } else {
    run_();
  }
  return true;
}

void BoundRun::RunAndRecord() {
  has_recorded_ = true;
  const auto stop = [&] {
    replay_ = api_->stop_recording({inputs_.data(), inputs_.size()},
                                   {outputs_.data(), outputs_.size()}, has_threads_);
  };
  api_->start_recording();
  try {
    run_();
  } catch (...) {
    stop();
    throw;
  }
  stop();
}

}  // namespace ort_recurrent
