// One caller's steps through a model.
#pragma once

#include "streams/step_model.h"

namespace ort_recurrent::streams {

class Stream {
 public:
  Stream(const OrtApi* api, OrtSession* session, const OrtRecurrentStateOptions& options)
      : model(api, session, options, false), caller(model.ports()) {}

  Named Step(Named inputs);
  // Returns whether such steps will neither allocate nor lock. `time_axes` may be null.
  bool Prepare(Named largest, const int* time_axes);

  StepModel model;
  Caller caller;

 private:
  void RehearseShorterBlocks(Named largest, const int* time_axes, int64_t length);
};

}  // namespace ort_recurrent::streams
