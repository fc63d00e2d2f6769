// Repeated steps of a session whose inputs and outputs are bound to fixed buffers. In Python, the
// copies and checks around the run would take as long as a small model.
//
// Nothing here catches or clears a Python exception, since it may be a signal handler's.
#include "stepper.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>

#include "bound_run.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

// Each is the array to write, then the one to read.
using Copies = std::vector<std::pair<py::array, py::array>>;

using Run = std::shared_ptr<BoundRun>;

// Whether `inner` is like `outer` without its first `skipped` axes.
bool IsLike(const py::array& inner, const py::array& outer, py::ssize_t skipped = 0) {
  return outer.ndim() >= skipped &&
         std::equal(inner.shape(), inner.shape() + inner.ndim(), outer.shape() + skipped,
                    outer.shape() + outer.ndim()) &&
         (inner.dtype().is(outer.dtype()) || inner.dtype().equal(outer.dtype()));
}

void Copy(py::array& to, const py::array& from) {
  std::memmove(to.mutable_data(), from.data(), size_t(to.nbytes()));
}

// Returns a null object if the mapping lacks the key.
py::object Find(py::handle mapping, const py::str& key) {
  if (!PyDict_CheckExact(mapping.ptr())) return mapping.contains(key) ? mapping[key] : py::object();
  PyObject* const item = PyDict_GetItemWithError(mapping.ptr(), key.ptr());
  if (!item && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_borrow<py::object>(item);
}

py::array Contiguous(const py::object& item) {
  py::array array(item);  // `ensure` would clear what the item's own conversion raises
  if (array.flags() & py::array::c_style) return array;
  array = py::array::ensure(array, py::array::c_style);
  if (!array) throw std::bad_alloc();
  return array;
}

// The buffers of the inputs and outputs that are not state.
class BoundPorts {
 public:
  BoundPorts(Buffers inputs, Buffers outputs)
      : inputs_(std::move(inputs)), outputs_(std::move(outputs)) {}

  // False if the inputs do not fit. In a `clip` of one frame, at least one has a first axis for it.
  bool TakeInputs(py::handle given, bool clip = false) {
    if (py::len(given) != inputs_.size()) return false;
    bool has_frame_axis = false;
    for (auto& [name, buffer] : inputs_) {
      const py::object item = Find(given, name);
      if (!item) return false;
      const py::array value = Contiguous(item);
      const bool is_clip = clip && IsLike(buffer, value, 1) && value.shape(0) == 1;
      if (!is_clip && !IsLike(buffer, value)) return false;
      has_frame_axis |= is_clip;
      Copy(buffer, value);
    }
    return has_frame_axis == clip;
  }

  py::dict Outputs(bool clip = false) const {
    constexpr int kEnsureCopy = 0x20;  // NumPy's flag, which pybind11 does not name
    py::dict results;
    for (const auto& [name, buffer] : outputs_) {
      const py::array copy = py::array::ensure(buffer, kEnsureCopy);
      if (!copy) throw std::bad_alloc();
      results[name] = clip ? py::object(copy[py::none()]) : py::object(copy);
    }
    return results;
  }

 private:
  Buffers inputs_, outputs_;
};

// A stream's step from one set of state to another. It leaves the first set as it is.
class Stepper {
 public:
  Stepper(Buffers inputs, Buffers outputs, Run run, Copies afterwards)
      : ports_(std::move(inputs), std::move(outputs)),
        run_(std::move(run)),
        afterwards_(std::move(afterwards)) {}

  // None if the inputs do not fit the buffers, or a direct run fails.
  template <bool kClip>
  py::object TryStep(py::handle given) {
    if (!ports_.TakeInputs(given, kClip) || !run_->TryRun()) return py::none();
    for (auto& [to, from] : afterwards_) Copy(to, from);
    return ports_.Outputs(kClip);
  }

 private:
  BoundPorts ports_;
  Run run_;
  Copies afterwards_;
};

// Steps of a fixed number of callers. Each has a row in the buffers of the states.
class RowStepper {
 public:
  // Each of `states` is the buffer that the run reads, then the one that it writes.
  RowStepper(Buffers inputs, Buffers outputs, Run run, Copies states)
      : ports_(std::move(inputs), std::move(outputs)),
        run_(std::move(run)),
        states_(std::move(states)) {}

  // `callers` has, for each caller, a list of contiguous arrays, which become the next state. None,
  // with those unchanged, if anything does not fit the buffers or a direct run fails. Otherwise
  // `written` gets an entry, which outlasts an exception that Python raises as this returns.
  py::object TryStep(const py::list& callers, py::handle given, py::list written) {
    Addresses own;
    if (!TakeStates(callers, own) || !ports_.TakeInputs(given)) return py::none();
    CopyRows(own, Rows::kToOld);
    if (!run_->TryRun()) return py::none();
    py::dict outputs = ports_.Outputs();
    written.append(true);
    CopyRows(own, Rows::kFromNew);
    return outputs;
  }

  // Gives the callers of the last `TryStep` their old state back.
  void Undo(const py::list& callers) {
    Addresses own;
    if (TakeStates(callers, own)) CopyRows(own, Rows::kFromOld);
  }

 private:
  using Addresses = std::vector<std::byte*>;  // by caller, then by state
  enum class Rows { kToOld, kFromOld, kFromNew };

  bool TakeStates(const py::list& callers, Addresses& own) const {
    own.reserve(callers.size() * states_.size());
    for (const py::handle caller : callers) {
      if (!TakeState(caller, callers.size(), own)) return false;
    }
    return true;
  }

  bool TakeState(py::handle caller, size_t rows, Addresses& own) const {
    if (!py::isinstance<py::list>(caller) || py::len(caller) != states_.size()) return false;
    auto state = states_.begin();
    for (const py::handle each : caller) {
      const py::array& buffer = (state++)->first;
      py::array array = each.cast<py::array>();
      const bool fits = IsLike(array, buffer, 1) && size_t(buffer.shape(0)) == rows;
      if (!fits || !(array.flags() & py::array::c_style)) return false;
      own.push_back(static_cast<std::byte*>(array.mutable_data()));
    }
    return true;
  }

  void CopyRows(const Addresses& own, Rows way) {
    for (size_t s = 0; s < states_.size(); ++s) {
      py::array& buffer = way == Rows::kFromNew ? states_[s].second : states_[s].first;
      const size_t bytes = size_t(buffer.nbytes() / buffer.shape(0));
      std::byte* row = static_cast<std::byte*>(buffer.mutable_data());
      for (size_t i = s; i < own.size(); i += states_.size(), row += bytes) {
        way == Rows::kToOld ? std::memcpy(row, own[i], bytes) : std::memcpy(own[i], row, bytes);
      }
    }
  }

  BoundPorts ports_;
  Run run_;
  Copies states_;
};

}  // namespace

void BindStepper(py::module_& module) {
  py::class_<BoundRun, Run>(module, "BoundRun")
      .def(py::init<py::object, Buffers, Buffers, bool>())
      .def_property_readonly("is_direct", &BoundRun::is_direct);
  py::class_<Stepper>(module, "Stepper")
      .def(py::init<Buffers, Buffers, Run, Copies>())
      .def("try_step", &Stepper::TryStep<false>)
      .def("try_clip_of_one", &Stepper::TryStep<true>);
  py::class_<RowStepper>(module, "RowStepper")
      .def(py::init<Buffers, Buffers, Run, Copies>())
      .def("try_step", &RowStepper::TryStep)
      .def("undo", &RowStepper::Undo);
}

}  // namespace ort_recurrent
