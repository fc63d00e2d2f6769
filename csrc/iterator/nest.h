// The loops that visit several views of one shape together, with neighbouring axes merged wherever
// every view allows it. The innermost two are left to a kernel.
#pragma once

#include <algorithm>
#include <array>

#include "iterator/view.h"

namespace ort_recurrent::iterator {

template <size_t kViews>
struct Nest {
  using Offsets = std::array<int64_t, kViews>;

  struct Loop {
    int64_t count = 1;
    Offsets strides{};
  };

  // Over the first `axes` axes of `views`, of which there may be fewer than kViews.
  Nest(std::span<const View> views, size_t axes) {
    for (size_t axis = 0; axis < axes; ++axis) {
      Loop loop{views[0].dims[axis], {}};
      if (loop.count == 1) continue;
      bool merges = !outer.empty();
      for (size_t v = 0; v < views.size(); ++v) {
        loop.strides[v] = views[v].strides[axis];
        merges = merges && outer.back().strides[v] == loop.strides[v] * loop.count;
      }
      if (merges) {
        outer.back() = {outer.back().count * loop.count, loop.strides};
      } else {
        outer.push_back(loop);
      }
    }
    for (Loop* inner : {&columns, &rows}) {
      if (outer.empty()) break;
      *inner = outer.back();
      outer.pop_back();
    }
  }

  // Calls `visit` with the offsets of each block of rows and columns.
  template <class Visit>
  void ForEachBlock(const Visit& visit) const {
    outer.empty() ? visit(Offsets{}) : Descend(0, {}, visit);
  }

  template <class Visit>
  void ForEachElement(const Visit& visit) const {
    ForEachBlock([&](Offsets row) {
      for (int64_t r = 0; r < rows.count; ++r, Advance(row, rows)) {
        Offsets at = row;
        for (int64_t c = 0; c < columns.count; ++c, Advance(at, columns)) visit(at);
      }
    });
  }

  std::vector<Loop> outer;
  Loop rows, columns;

 private:
  static void Advance(Offsets& offsets, const Loop& loop) {
    for (size_t v = 0; v < kViews; ++v) offsets[v] += loop.strides[v];
  }

  template <class Visit>
  void Descend(size_t depth, Offsets offsets, const Visit& visit) const {
    for (int64_t i = 0; i < outer[depth].count; ++i, Advance(offsets, outer[depth])) {
      depth + 1 == outer.size() ? visit(offsets) : Descend(depth + 1, offsets, visit);
    }
  }
};

}  // namespace ort_recurrent::iterator
