// How a call is divided: over threads, and into pieces that suit the caches. Results are the same,
// bit for bit, under every schedule.
#pragma once

#include "rnn/sequence.h"

namespace ort_recurrent {

// A job is one direction of one group of rows. Jobs are independent.
struct Schedule {
  size_t groups = 1;      // of rows
  size_t group_rows = 1;  // at most
  size_t team = 1;        // workers on each job
  size_t workers = 1;     // in all
  size_t wanted = 1;      // workers that the call is large enough for
  // A team splits each step by hidden units, or else one member takes the steps while the others
  // project the next chunk's inputs.
  bool project_ahead = false;
  bool projects_by_rows = false;  // if there are too few units to share that by
  size_t parts = 1;               // of each phase
  size_t chunk_rows = 1;          // rows of x that are projected at once
  bool has_small_cells = false;   // see small_cells.h
  bool packs_cells = false;       // several of those in a vector
  size_t block_units = 1;         // units between a product and its activations
};

template <class T>
Schedule MakeSchedule(const Sequence<T>& sequence, size_t threads);

}  // namespace ort_recurrent
