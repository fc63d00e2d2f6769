// Repeated steps of a session whose inputs and outputs are bound to fixed buffers. In Python, the
// copies and checks around the run would take as long as a small model.
//
// Nothing here catches or clears a Python exception, since it may be a signal handler's.
#include "stepper.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "arrays.h"
#include "bound_run.h"
#include "pool_rows.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

// Each is the array to write, then the one to read.
using Copies = std::vector<std::pair<py::array, py::array>>;

using Run = std::shared_ptr<BoundRun>;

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
      CopyArray(buffer, value);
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

// A run from one set of states to another. It leaves the first set as it is.
struct Transition {
  bool TryRun() {
    if (!run->TryRun()) return false;
    for (auto& [to, from] : afterwards) CopyArray(to, from);
    return true;
  }

  Run run;
  Copies afterwards;
};

// A stream's step.
class Stepper {
 public:
  Stepper(Buffers inputs, Buffers outputs, Transition transition)
      : ports_(std::move(inputs), std::move(outputs)), transition_(std::move(transition)) {}

  // None if the inputs do not fit the buffers, or a direct run fails.
  template <bool kClip>
  py::object TryStep(py::handle given) {
    if (!ports_.TakeInputs(given, kClip) || !transition_.TryRun()) return py::none();
    return ports_.Outputs(kClip);
  }

 private:
  BoundPorts ports_;
  Transition transition_;
};

// Steps of a fixed number of callers. Each has a row in the buffers of the states.
class RowStepper {
 public:
  // The transitions are by the side that they read.
  RowStepper(Buffers inputs, Buffers outputs, std::shared_ptr<PoolRows> rows,
             std::array<Transition, 2> transitions)
      : ports_(std::move(inputs), std::move(outputs)),
        rows_(std::move(rows)),
        transitions_(std::move(transitions)) {}

  // `callers` has, for each caller, a list of contiguous arrays, which gets the next state. None,
  // with their values unchanged, if anything does not fit the buffers or a direct run fails.
  // Otherwise `written` gets an entry, which outlasts an exception that Python raises as this
  // returns.
  py::object TryStep(const py::list& callers, py::handle given, py::list written) {
    if (!ports_.TakeInputs(given) || !rows_->TryToSeat(callers)) return py::none();
    if (!transitions_[rows_->side()].TryRun()) return py::none();
    py::dict outputs = ports_.Outputs();
    written.append(true);
    rows_->Turn();
    return outputs;
  }

  // Gives the callers of the last `TryStep` their old state back.
  void Undo() { rows_->Turn(); }

 private:
  BoundPorts ports_;
  std::shared_ptr<PoolRows> rows_;
  std::array<Transition, 2> transitions_;
};

}  // namespace

void BindStepper(py::module_& module) {
  py::class_<BoundRun, Run>(module, "BoundRun")
      .def(py::init<py::object, Buffers, Buffers, bool>())
      .def_property_readonly("is_direct", &BoundRun::is_direct);
  py::class_<Transition>(module, "Transition").def(py::init<Run, Copies>());
  py::class_<PoolRows, std::shared_ptr<PoolRows>>(module, "PoolRows")
      .def(py::init<std::array<std::vector<PoolRows::Row>, 2>>());
  py::class_<Stepper>(module, "Stepper")
      .def(py::init<Buffers, Buffers, Transition>())
      .def("try_step", &Stepper::TryStep<false>)
      .def("try_clip_of_one", &Stepper::TryStep<true>);
  py::class_<RowStepper>(module, "RowStepper")
      .def(py::init<Buffers, Buffers, std::shared_ptr<PoolRows>, std::array<Transition, 2>>())
      .def("try_step", &RowStepper::TryStep)
      .def("undo", &RowStepper::Undo);
}

}  // namespace ort_recurrent
