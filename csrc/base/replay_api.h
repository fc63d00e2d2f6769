// Running a session's only node again, on the same memory, without going through ONNX Runtime. On a
// small model, ORT's own work for each call takes a quarter of the time.
//
// The op library has these functions, and the Python module calls them. They are separate binaries
// with separate heaps, so only plain types pass between them.
#pragma once

#include <cstddef>

#include "base/loans.h"

namespace ort_recurrent {

class Replay;

struct ReplayApi {
  struct Addresses {
    const void* const* data;
    size_t count;
  };

  // Between these two, the caller runs the session once on this thread, with its inputs and outputs
  // bound to these addresses. The result is null unless that ran one program, directly on them. It
  // is also null if the call is long enough to gain from threads, and the session has them.
  void (*start_recording)();
  Replay* (*stop_recording)(Addresses inputs, Addresses outputs, bool has_threads);
  // The session and the bound memory must still be alive. False if the run fails.
  bool (*run)(Replay*);
  void (*release)(Replay*);
  // Offers caches to the program that this thread runs next, through ORT. Null ends the offer.
  void (*lend)(Lending*);
};

}  // namespace ort_recurrent
