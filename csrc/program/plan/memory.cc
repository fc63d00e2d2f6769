// Gives each array a place in an arena. Arrays that are never live together share memory.
#include <algorithm>

#include "base/free_list.h"
#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// Tasks, both ends included.
struct Span {
  size_t first = SIZE_MAX, last = 0;

  void Cover(Span other) {
    first = std::min(first, other.first);
    last = std::max(last, other.last);
  }
};

std::vector<Span> Lifetimes(const Work& work) {
  std::vector<Span> loops(work.loops.size()), lifetimes(work.arrays.size());
  Span chunk;
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    for (const size_t loop : work.tasks[t].within) loops[loop].Cover({t, t});
    if (work.tasks[t].stage == Stage::kChunk) chunk.Cover({t, t});
  }
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    const Task& task = work.tasks[t];
    for (const Guard& guard : task.guards) lifetimes[guard.flag].Cover({t, t});
    for (const View& view : task.operands) {
      // An array that is not made anew in each iteration of a loop lives through all of it.
      const size_t depth = work.ArrayOf(view).depth;
      Span& lifetime = lifetimes[view.array];
      lifetime.Cover(depth < task.within.size() ? loops[task.within[depth]] : Span{t, t});
      if (task.stage == Stage::kChunk && lifetime.first < chunk.first) lifetime.Cover(chunk);
    }
  }
  return lifetimes;
}

}  // namespace

Arenas PlaceArrays(Work& work) {
  std::vector<std::vector<size_t>> born(work.tasks.size()), dying(work.tasks.size());
  const std::vector<Span> lifetimes = Lifetimes(work);
  for (size_t a = 0; a < work.arrays.size(); ++a) {
    const Array::Home home = work.arrays[a].home;
    if (home == Array::kPort || home == Array::kConstant || lifetimes[a].first == SIZE_MAX)
      continue;
    born[lifetimes[a].first].push_back(a);
    dying[lifetimes[a].last].push_back(a);
  }
  // The padding also keeps arrays of a round size from falling on the same sets of the cache.
  const auto room = [](const Array& array) {
    return RoundUp(array.bytes(), kCacheLine) + kernels::kMaxVectorBytes;
  };
  FreeList arenas[2] = {FreeList(kMaxSize), FreeList(kMaxSize)};  // shared, and private
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    for (const size_t a : born[t]) {
      Array& array = work.arrays[a];
      const std::optional<size_t> offset = arenas[array.is_private].Take(room(array));
      if (!offset) Fail("it needs more than ", kMaxSize, " bytes of scratch memory");
      array.arena_offset = *offset;
    }
    for (const size_t a : dying[t]) {
      const Array& array = work.arrays[a];
      arenas[array.is_private].Return(array.arena_offset, room(array));
    }
  }
  return {arenas[0].high_water(), arenas[1].high_water()};
}

}  // namespace ort_recurrent::program
