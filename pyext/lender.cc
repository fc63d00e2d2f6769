#include "lender.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "base/attributes.h"
#include "base/memory.h"
#include "ort/direct_call.h"

namespace py = pybind11;

namespace ort_recurrent {
namespace {

using Floats32 = py::array_t<float>;

constexpr char kCapsuleName[] = "ort_recurrent.room";
// Rows that lay a power of two apart would crowd into a few of the cache's sets.
constexpr int64_t kOddEntries = 16;

// The memory of one cache. It lives in a capsule, which is the base of each array in it.
class Room {
 public:
  // Returns a copy of the array, in new memory with room for well over `wanted` entries.
  static Floats32 Holding(const Floats32& array, int64_t axis, int64_t wanted) {
    const Ints shape = ShapeOf(array);
    auto room = std::make_unique<Room>(shape, axis, wanted);
    const py::capsule base(room.get(), kCapsuleName,
                           [](void* own) { delete static_cast<Room*>(own); });
    const Room& kept = *room.release();
    Floats32 copy(shape, kept.strides_, kept.start(), base);
    copy[py::ellipsis()] = array;
    return copy;
  }

  // Returns null if the array lies elsewhere.
  static Room* Of(py::handle array) {
    if (!py::isinstance<py::array>(array)) return nullptr;
    const py::object base = py::reinterpret_borrow<py::array>(array).base();
    if (!PyCapsule_IsValid(base.ptr(), kCapsuleName)) return nullptr;
    return static_cast<Room*>(PyCapsule_GetPointer(base.ptr(), kCapsuleName));
  }

  Room(Ints shape, int64_t axis, int64_t wanted) : axis_(axis), strides_(shape.size()) {
    if (axis != Loan::kNoAxis) {
      capacity_ = int64_t(std::bit_ceil(size_t(wanted + wanted / 2))) + kOddEntries;
      shape[size_t(axis)] = capacity_;
    }
    size_t bytes = sizeof(float);
    for (size_t a = shape.size(); a-- > 0; bytes = CheckedProduct(bytes, size_t(shape[a])))
      strides_[a] = int64_t(bytes);
    memory_ = Buffer(bytes + Loan::kPaddingBytes);
  }

  int64_t axis() const { return axis_; }

  // Starts a step from this array.
  Loan Lend(Floats32& array, const std::string& output) {
    saved_places_.clear();
    saved_bytes_.clear();
    saved_for_ = array.ptr();
    float* const data = array.mutable_data();
    const int64_t used = axis_ == Loan::kNoAxis ? 0 : (data - start()) / EntryStride();
    return {start(), output.c_str(), data, axis_, capacity_, capacity_ - used, Save, this};
  }

  // Returns an array of the same shape that ORT need not copy. Its values mean nothing.
  Floats32 StandIn(const Floats32& array) const {
    return Floats32(ShapeOf(array), start(), array.base());
  }

  Floats32 Following(const Floats32& array, const Loan& loan) const {
    Ints shape = ShapeOf(array);
    if (axis_ == Loan::kNoAxis) return Floats32(shape, strides_, loan.data, array.base());
    shape[size_t(axis_)] = loan.length;
    return Floats32(shape, strides_, loan.data + loan.dropped * EntryStride(), array.base());
  }

  // Puts back what the last step overwrote, if it started from this array.
  void TakeBack(py::handle array) {
    if (array.ptr() != saved_for_) return;
    for (; !saved_places_.empty(); saved_places_.pop_back()) {
      const auto [address, bytes] = saved_places_.back();
      std::memcpy(address, saved_bytes_.data() + saved_bytes_.size() - bytes, bytes);
      saved_bytes_.resize(saved_bytes_.size() - bytes);
    }
  }

 private:
  static Ints ShapeOf(const py::array& array) {
    return {array.shape(), array.shape() + array.ndim()};
  }

  static bool Save(void* owner, void* address, size_t bytes) {
    Room& room = *static_cast<Room*>(owner);
    const size_t earlier = room.saved_bytes_.size();
    try {
      room.saved_bytes_.resize(earlier + bytes);
      room.saved_places_.emplace_back(address, bytes);
    } catch (const std::bad_alloc&) {
      room.saved_bytes_.resize(earlier);
      return false;
    }
    std::memcpy(room.saved_bytes_.data() + earlier, address, bytes);
    return true;
  }

  float* start() const { return reinterpret_cast<float*>(memory_.data()); }
  int64_t EntryStride() const { return strides_[size_t(axis_)] / int64_t(sizeof(float)); }

  int64_t axis_, capacity_ = 0;
  Ints strides_;  // in bytes
  Buffer memory_;
  const PyObject* saved_for_ = nullptr;  // only compared: it may be gone
  std::vector<std::pair<void*, size_t>> saved_places_;
  std::vector<std::byte> saved_bytes_;
};

void TakeBack(const py::iterable& arrays) {
  for (const py::handle array : arrays) {
    if (Room* const room = Room::Of(array)) room->TakeBack(array);
  }
}

// Whether the array has that axis, and an entry along it takes up memory.
bool HasEntries(const py::array& array, int64_t axis) {
  for (int64_t other = 0; other < array.ndim(); ++other) {
    if (other != axis && array.shape(other) == 0) return false;
  }
  return axis < array.ndim();
}

class CacheLender {
 public:
  struct Cache {
    std::string input, output;
    int64_t axis;
  };

  explicit CacheLender(const std::vector<std::tuple<std::string, std::string, int64_t>>& caches) {
    for (const auto& [input, output, axis] : caches) caches_.push_back({input, output, axis});
  }

  // Returns what `run(feeds)` does, with the next caches added to it. If the program refuses some,
  // nothing has run, and this returns a set of their inputs' names. It changes `feeds`.
  py::object Run(const py::object& run, const py::dict& feeds) {
    std::vector<Floats32> arrays;
    for (const Cache& cache : caches_) {
      Floats32& array = arrays.emplace_back(feeds[cache.input.c_str()]);
      if (!HasEntries(array, cache.axis)) return py::set(py::make_tuple(cache.input));
      const Room* const room = Room::Of(array);
      if (room && room->axis() == cache.axis) continue;
      const int64_t length = cache.axis == Loan::kNoAxis ? 0 : array.shape(cache.axis);
      array = Room::Holding(array, cache.axis, length);
    }
    for (;;) {
      std::vector<Loan> loans;
      for (size_t i = 0; i < arrays.size(); ++i) {
        Room& room = *Room::Of(arrays[i]);
        loans.push_back(room.Lend(arrays[i], caches_[i].output));
        feeds[caches_[i].input.c_str()] = room.StandIn(arrays[i]);
      }
      py::list results = RunLending(run, feeds, loans);
      py::set refused;
      bool has_moved = false;
      for (size_t i = 0; i < loans.size(); ++i) {
        if (loans[i].answer == Loan::kRefused) refused.add(caches_[i].input);
        if (loans[i].answer != Loan::kTooShort) continue;
        arrays[i] = Room::Holding(arrays[i], caches_[i].axis, loans[i].reach);
        has_moved = true;
      }
      if (!refused.empty()) return refused;
      if (has_moved) continue;
      for (size_t i = 0; i < loans.size(); ++i)
        results.append(Room::Of(arrays[i])->Following(arrays[i], loans[i]));
      return results;
    }
  }

  size_t weight_bytes() const { return weight_bytes_; }

 private:
  py::object RunLending(const py::object& run, const py::dict& feeds, std::vector<Loan>& loans) {
    struct Offer {
      ~Offer() { ort::Lend(nullptr); }
    };
    Lending lending{loans.data(), loans.size()};
    const Offer offer;
    ort::Lend(&lending);
    py::object results = run(feeds, py::none());
    weight_bytes_ = lending.weight_bytes;
    return results;
  }

  std::vector<Cache> caches_;
  size_t weight_bytes_ = 0;
};

}  // namespace

void BindLender(py::module_& module) {
  py::class_<CacheLender>(module, "CacheLender")
      .def(py::init<const std::vector<std::tuple<std::string, std::string, int64_t>>&>())
      .def("run", &CacheLender::Run)
      .def_property_readonly("weight_bytes", &CacheLender::weight_bytes);
  module.def("take_back", TakeBack);
}

}  // namespace ort_recurrent
