#include "stepper.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstring>

namespace py = pybind11;

namespace ort_recurrent {
namespace {

// Contiguous arrays of numbers, by name.
using Buffers = std::vector<std::pair<py::str, py::array>>;
// Each is the array to write, then the one to read.
using Copies = std::vector<std::pair<py::array, py::array>>;

bool HasSameForm(const py::array& a, const py::array& b) {
  return std::equal(a.shape(), a.shape() + a.ndim(), b.shape(), b.shape() + b.ndim()) &&
         (a.dtype().is(b.dtype()) || a.dtype().equal(b.dtype()));
}

void Copy(py::array& to, const py::array& from) {
  std::memmove(to.mutable_data(), from.data(), size_t(to.nbytes()));
}

class Stepper {
 public:
  // One set of state to read, and the other to write.
  struct Turn {
    py::object binding;
    Copies afterwards;
  };

  Stepper(py::object run, Buffers inputs, Buffers outputs,
          std::array<std::pair<py::object, Copies>, 2> turns)
      : run_(std::move(run)),
        inputs_(std::move(inputs)),
        outputs_(std::move(outputs)),
        turns_{{turns[0].first, turns[0].second}, {turns[1].first, turns[1].second}} {}

  // None, with the state unchanged, if the inputs do not fit the buffers or the run fails.
  py::object TryStep(py::handle given) {
    try {
      if (!TakeInputs(given)) return py::none();
      run_(turns_[turn].binding);
    } catch (py::error_already_set& error) {
      // An ordinary run will give the result, or ORT's usual error.
      if (!error.matches(PyExc_Exception)) throw;
      return py::none();
    }
    for (auto& [to, from] : turns_[turn].afterwards) Copy(to, from);
    turn ^= 1;
    py::dict results;
    for (const auto& [name, buffer] : outputs_) {
      results[name] = py::array::ensure(buffer, kEnsureCopy);
    }
    return results;
  }

  size_t turn = 0;

 private:
  static constexpr int kEnsureCopy = 0x20;  // NumPy's flag, which pybind11 does not name

  bool TakeInputs(py::handle given) {
    if (py::len(given) != inputs_.size()) return false;
    for (auto& [name, buffer] : inputs_) {
      const py::array value = py::array::ensure(given[name], py::array::c_style);
      if (!value || !HasSameForm(value, buffer)) return false;
      Copy(buffer, value);
    }
    return true;
  }

  py::object run_;
  Buffers inputs_, outputs_;
  Turn turns_[2];
};

}  // namespace

void BindStepper(py::module_& module) {
  py::class_<Stepper>(module, "Stepper")
      .def(py::init<py::object, Buffers, Buffers, std::array<std::pair<py::object, Copies>, 2>>())
      .def("try_step", &Stepper::TryStep)
      .def_readonly("turn", &Stepper::turn);
}

}  // namespace ort_recurrent
