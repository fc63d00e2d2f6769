// Gives each array a place in an arena. Arrays that are never live together share memory.
#include <algorithm>
#include <set>
#include <unordered_map>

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

// The padding also keeps arrays of a round size from falling on the same sets of the cache.
Size RoomFor(const Array& array) {
  return RoundedUp(array.bytes(), kCacheLine) + kernels::kMaxVectorBytes;
}

// Arrays of fixed sizes come first, so they keep their places whatever the other sizes are. Each of
// the others takes a shelf, which is as large as the largest array that is ever on it.
class Arena {
 public:
  void Take(Array& array) {
    const Size room = RoomFor(array);
    if (!array.count.is_fixed()) return TakeShelf(array, room);
    const std::optional<size_t> offset = fixed_.Take(size_t(room.sample()));
    if (!offset) Fail("it needs more than ", kMaxSize, " bytes of scratch memory");
    array.arena_offset = int64_t(*offset);
  }

  void Return(const Array& array) {
    if (array.count.is_fixed())
      return fixed_.Return(size_t(array.arena_offset.sample()), size_t(RoomFor(array).sample()));
    const size_t shelf = shelf_of_.at(&array);
    free_shelves_.emplace(shelves_[shelf].room.sample(), shelf);
  }

  // Places the shelves, and returns the size of the arena.
  Size Finish() {
    Size end = int64_t(fixed_.high_water());
    for (const Shelf& shelf : shelves_) {
      for (Array* const array : shelf.arrays) array->arena_offset = end;
      end = CheckedCount(end + shelf.room, 1);
    }
    return end;
  }

 private:
  struct Shelf {
    Size room;
    std::vector<Array*> arrays;
  };

  // Takes the free shelf that is nearest in size, and of those the oldest.
  std::optional<size_t> TakeFreeShelf(int64_t room) {
    if (free_shelves_.empty()) return std::nullopt;
    const auto misfit = [&](auto shelf) {
      return std::pair(std::abs(shelf->first - room), shelf->second);
    };
    auto best = free_shelves_.lower_bound({room, 0});
    if (best != free_shelves_.begin()) {
      const auto smaller = free_shelves_.lower_bound({std::prev(best)->first, 0});
      if (best == free_shelves_.end() || misfit(smaller) < misfit(best)) best = smaller;
    }
    return free_shelves_.extract(best).value().second;
  }

  void TakeShelf(Array& array, const Size& room) {
    const size_t index = shelf_of_[&array] = TakeFreeShelf(room.sample()).value_or(shelves_.size());
    if (index == shelves_.size()) shelves_.push_back({room, {}});
    shelves_[index].room = Greater(shelves_[index].room, room);
    shelves_[index].arrays.push_back(&array);
  }

  FreeList fixed_{kMaxSize};
  std::vector<Shelf> shelves_;
  std::set<std::pair<int64_t, size_t>> free_shelves_;  // the room in the sample, and the index
  std::unordered_map<const Array*, size_t> shelf_of_;
};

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
  Arena arenas[2];  // shared, and private
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    for (const size_t a : born[t]) arenas[work.arrays[a].is_private].Take(work.arrays[a]);
    for (const size_t a : dying[t]) arenas[work.arrays[a].is_private].Return(work.arrays[a]);
  }
  return {arenas[0].Finish(), arenas[1].Finish()};
}

}  // namespace ort_recurrent::program
