// What the kernels of matrix products and of convolutions share.
#pragma once

#include "program/run/kernel_makers.h"

namespace ort_recurrent::program {

// Enough rows to hide the fetching of the weights, and few enough to stay in L2 beside them.
inline constexpr size_t kRowsAtOnce = cost::kRowsForMemory;

// Shares the panels of one product among threads, for one with too few rows to share in blocks.
class PanelSplitter {
 public:
  PanelSplitter() = default;
  PanelSplitter(const KernelRequest& request, size_t rows, size_t panels, size_t depth,
                bool has_far_weights = false)
      : panels_(panels) {
    // With few rows, the time goes to reading the weights.
    const size_t least_rows = has_far_weights ? cost::kRowsAsSlowAsFarWeights : 4;
    const double work = double(std::max(rows, least_rows) * panels) * double(depth);
    const double most = request.has_pool ? double(std::min(CeilDiv(panels, 4), MostWorkers())) : 1;
    wanted_ = size_t(std::max(1.0, std::min(work / cost::kMultiplyAddsPerProductWorker, most)));
    workers_ = std::min(wanted_, request.threads);
  }

  template <class Multiply>
  void Run(const RunContext& context, const Multiply& multiply) const {
    if (wanted_ == 1 || !context.pool)
      return multiply(kernels::Panels{0, panels_, context.backwards});
    context.pool_size->Run(*context.pool, workers_, wanted_, [&](size_t i) {
      const size_t first = panels_ * i / workers_;
      multiply(kernels::Panels{first, panels_ * (i + 1) / workers_ - first, context.backwards});
    });
  }

 private:
  size_t panels_ = 0;
  size_t wanted_ = 1;
  size_t workers_ = 1;
};

inline void RepeatTerms(std::vector<kernels::Contraction::Term>& terms, int64_t count,
                        int64_t a_stride, int64_t b_stride) {
  Repeat(terms, count, [&](kernels::Contraction::Term term, int64_t iteration) {
    return kernels::Contraction::Term{term.a + iteration * a_stride, term.b + iteration * b_stride};
  });
}

}  // namespace ort_recurrent::program
