// The steps of many callers, each with a state of its own.
#pragma once

#include <unordered_map>

#include "streams/step_model.h"

namespace ort_recurrent::streams {

class Pool {
 public:
  Pool(const OrtApi* api, OrtSession* session, const OrtRecurrentStateOptions& options)
      : model_(api, session, options, true), all_(model_.ports()) {}

  Named Step(std::span<const uint64_t> ids, Named inputs);
  void Remove(uint64_t id) { callers_.erase(id); }
  Named StateOf(uint64_t id);
  void SetState(uint64_t id, Named state);

 private:
  // These write each caller's next state, and the results of `all_`.
  void RunTogether(Named inputs);
  void RunInTurn(Named inputs);

  StepModel model_;
  std::unordered_map<uint64_t, Caller> callers_;
  std::vector<Caller*> stepping_;
  Caller all_;  // each of its tensors has a row for each of those
};

}  // namespace ort_recurrent::streams
