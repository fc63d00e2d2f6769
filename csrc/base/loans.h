// A stream lends its large caches to a program, which then changes them where they lie. This
// passes between two binaries, and so has only plain types.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ort_recurrent {

// One state of float32. It has the shape of the input that stands in for it, and lies in row-major
// order, but as if `axis` had `capacity` entries.
struct Loan {
  static constexpr int64_t kNoAxis = -1;        // then it has no room, and can only be overwritten
  static constexpr size_t kPaddingBytes = 256;  // that may be read after its end

  enum Answer : int64_t {
    kRefused,   // the next state is not this one with some entries dropped, added or overwritten
    kTooShort,  // the step needs `reach` entries
    kTaken,
  };

  const void* stand_in;  // the data of that input
  const char* output;
  float* data;
  int64_t axis, capacity;
  int64_t room;  // the entries from `data` on
  // The program calls this before it overwrites anything. False if it is out of memory.
  bool (*save)(void* owner, void* address, size_t bytes);
  void* owner;

  // The program sets these. The next state has `length` entries, after the first `dropped`.
  Answer answer = kRefused;
  int64_t dropped = 0, length = 0, reach = 0;
};

// The step runs only if all are taken. It then allocates none of their outputs.
struct Lending {
  Loan* loans;
  size_t count;
  size_t weight_bytes = 0;  // the program sets it
};

}  // namespace ort_recurrent
