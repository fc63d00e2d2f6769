// The buffers of a pool's states, in which the callers of the last step stay. So callers that step
// together again and again cost no copies.
//
// A caller is a list with an array for each state. Those of a resident are views of its row.
#pragma once

#include <pybind11/numpy.h>

#include <array>
#include <vector>

namespace ort_recurrent {

// A step reads one side of the buffers, and writes the other. All residents are on the same side.
class PoolRows {
 public:
  using Row = std::vector<pybind11::array>;  // by state

  explicit PoolRows(std::array<std::vector<Row>, 2> sides);
  PoolRows(const PoolRows&) = delete;
  ~PoolRows();

  size_t side() const { return side_; }
  // Makes the callers the only residents, in the first rows. Returns false, with nothing changed,
  // unless their arrays are contiguous and like the rows.
  bool TryToSeat(const pybind11::list& callers);
  // Gives the residents their rows on the other side.
  void Turn();

 private:
  size_t capacity() const { return sides_[0].size(); }
  size_t state_count() const { return spare_.size(); }
  bool Fits(pybind11::handle caller) const;
  // Whether that row's resident still has its state there.
  bool Sits(size_t row, size_t state) const;
  void Gather(const pybind11::list& callers);
  // Gives a resident arrays of its own.
  void Evict(size_t row);
  void KeepResidents(size_t count);

  std::array<std::vector<Row>, 2> sides_;
  size_t side_ = 0;
  std::vector<pybind11::object> residents_;  // by row; some may have other arrays by now
  std::vector<Row> spare_;                   // by state: what newcomers leave for those who go
};

}  // namespace ort_recurrent
