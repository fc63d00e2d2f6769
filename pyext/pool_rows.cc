#include "pool_rows.h"

#include "arrays.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

py::handle StateOf(py::handle caller, size_t state) {
  return PyList_GET_ITEM(caller.ptr(), py::ssize_t(state));
}

void SetState(py::handle caller, size_t state, const py::array& array) {
  py::reinterpret_borrow<py::list>(caller)[state] = array;
}

}  // namespace

PoolRows::PoolRows(std::array<std::vector<Row>, 2> sides)
    : sides_(std::move(sides)), spare_(sides_[0].at(0).size()) {
  for (Row& spare : spare_) spare.reserve(capacity());
}

// Or an idle caller would keep all of the buffers alive.
PoolRows::~PoolRows() {
  const py::error_scope pending;
  try {
    KeepResidents(0);
  } catch (const std::exception&) {
    // Without memory they keep their views, which are still right.
  }
}

bool PoolRows::TryToSeat(const py::list& callers) {
  bool are_seated = callers.size() <= residents_.size();
  for (size_t row = 0; are_seated && row < callers.size(); ++row) {
    const py::handle caller = PyList_GET_ITEM(callers.ptr(), py::ssize_t(row));
    are_seated = caller.is(residents_[row]);
    for (size_t state = 0; are_seated && state < state_count(); ++state)
      are_seated = Sits(row, state);
  }
  if (are_seated) {
    KeepResidents(callers.size());
    return true;
  }
  for (const py::handle caller : callers) {
    if (!Fits(caller)) return false;
  }
  Gather(callers);
  return true;
}

void PoolRows::Turn() {
  for (size_t row = 0; row < residents_.size(); ++row) {
    for (size_t state = 0; state < state_count(); ++state) {
      if (Sits(row, state)) SetState(residents_[row], state, sides_[side_ ^ 1][row][state]);
    }
  }
  side_ ^= 1;
}

bool PoolRows::Fits(py::handle caller) const {
  if (!py::isinstance<py::list>(caller) || py::len(caller) != state_count()) return false;
  for (size_t state = 0; state < state_count(); ++state) {
    if (!py::isinstance<py::array>(StateOf(caller, state))) return false;
    const auto array = py::reinterpret_borrow<py::array>(StateOf(caller, state));
    if (!IsLike(array, sides_[0][0][state]) || !(array.flags() & py::array::c_style)) return false;
  }
  return true;
}

bool PoolRows::Sits(size_t row, size_t state) const {
  const py::handle caller = residents_[row];
  return size_t(PyList_GET_SIZE(caller.ptr())) == state_count() &&
         StateOf(caller, state).is(sides_[side_][row][state]);
}

// All that can fail comes before any caller takes its new row.
void PoolRows::Gather(const py::list& callers) {
  std::vector<py::object> newcomers;
  std::vector<PyObject*> staying;
  for (const py::handle caller : callers) {
    Row& seat = sides_[side_ ^ 1].at(newcomers.size());
    for (size_t state = 0; state < state_count(); ++state)
      CopyArray(seat[state], py::reinterpret_borrow<py::array>(StateOf(caller, state)));
    newcomers.push_back(py::reinterpret_borrow<py::object>(caller));
    staying.push_back(caller.ptr());
  }
  std::ranges::sort(staying);
  for (size_t row = 0; row < residents_.size(); ++row) {
    if (!std::ranges::binary_search(staying, residents_[row].ptr())) Evict(row);
  }
  side_ ^= 1;
  residents_.swap(newcomers);
  for (size_t row = 0; row < residents_.size(); ++row) {
    for (size_t state = 0; state < state_count(); ++state) {
      const auto old = py::reinterpret_borrow<py::array>(StateOf(residents_[row], state));
      SetState(residents_[row], state, sides_[side_][row][state]);
      const bool is_unused = old.ref_count() == 1 && old.owndata() && old.writeable();
      if (is_unused && spare_[state].size() < capacity()) spare_[state].push_back(old);
    }
  }
}

void PoolRows::Evict(size_t row) {
  for (size_t state = 0; state < state_count(); ++state) {
    if (!Sits(row, state)) continue;
    const py::array& view = sides_[side_][row][state];
    Row& spare = spare_[state];
    if (spare.empty())
      spare.emplace_back(view.dtype(), std::vector(view.shape(), view.shape() + view.ndim()));
    CopyArray(spare.back(), view);
    SetState(residents_[row], state, spare.back());
    spare.pop_back();
  }
}

void PoolRows::KeepResidents(size_t count) {
  for (; residents_.size() > count; residents_.pop_back()) Evict(residents_.size() - 1);
}

}  // namespace ort_recurrent
