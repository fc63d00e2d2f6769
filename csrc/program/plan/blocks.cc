// Fusion, blocking and threads, which are all one thing: a group of tasks shares a loop over blocks
// of their work. An array that only the group uses shrinks to one block, so it stays in the cache
// and does not grow with the batch or the length. Blocks are independent, so workers can share
// them.
//
// This is done three times, each inside the blocks of the last. First for L2, though a product with
// large weights stretches a block to have rows for them. So again for L2, without such products.
// Then for L1, where a chain of element-wise tasks and the product before them become one loop.
#include <algorithm>
#include <functional>
#include <numeric>
#include <unordered_set>
#include <utility>

#include "base/cost.h"
#include "program/plan/groups.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

// A group stops looking for members after this many tasks in a row that do not join.
constexpr size_t kMaxTasksPassed = 32;

enum class Cache { kL2, kInnerL2, kL1 };

// Where a list of tasks stands.
struct Setting {
  Cache cache;
  bool is_on_worker;

  // For the values that one task touches in a block.
  size_t room() const {
    if (cache == Cache::kL1) return cost::L1Block();
    return cache == Cache::kL2 ? cost::L2Block() : cost::InnerL2Block();
  }
};

// Whether the task is a product, and the iterations of this loop are rows with the same weights.
bool SharesWeights(const Task& task, size_t axis) {
  const std::optional<size_t> weights = TraitsOf(task).weights_operand;
  return weights ? !task.operands[*weights].MovesInSample(axis) : IsProduct(task);
}

// What a member of a group costs, and the fewest units of a block that it does well with.
struct Demand {
  int64_t least_units;
  double cycles;
};

// Returns the fewest units that a block should have. Members that would cost little even in blocks
// of one unit, such as the dense layers of a squeeze-and-excite block, do not get their way.
int64_t LeastUnits(std::vector<Demand> demands, double all_cycles) {
  std::ranges::sort(demands, std::greater(), &Demand::least_units);
  double starved_cycles = 0;
  for (const Demand& demand : demands) {
    starved_cycles += demand.cycles * double(demand.least_units);
    if (starved_cycles >= cost::kStarvedShare * all_cycles) return demand.least_units;
  }
  return 1;
}

class Blocker {
 public:
  Blocker(Work& work, size_t threads)
      : work_(work), threads_(threads), access_counts_(work.arrays.size()) {
    for (const Task& task : work.tasks) {
      for (const View& view : task.operands) ++access_counts_[view.array];
    }
  }

  // `tasks` are neighbours within the same loops.
  void Split(std::vector<Task> tasks, Setting setting, std::vector<Task>& out) {
    for (Task& task : tasks) MergeLoops(task);
    // Groups grow backwards, from a consumer to its producers, and run in their last member's
    // place.
    std::vector<bool> is_taken(tasks.size());
    std::vector<std::optional<Group>> groups(tasks.size());
    for (size_t t = tasks.size(); t-- > 0;) {
      if (is_taken[t] || !IsLarge(tasks[t], setting)) continue;
      groups[t] = LargestGroup(tasks, t, is_taken, setting);
      if (!groups[t]) continue;
      for (const Group::Member& member : groups[t]->members()) is_taken[member.task] = true;
    }
    std::vector<Task> loose;
    for (size_t t = 0; t < tasks.size(); ++t) {
      if (!is_taken[t]) loose.push_back(tasks[t]);
      if (!groups[t]) continue;
      Descend(std::exchange(loose, {}), setting, out);
      SplitGroup(tasks, *groups[t], setting, out);
    }
    Descend(std::move(loose), setting, out);
  }

 private:
  // Goes on to the next cache.
  void Descend(std::vector<Task> tasks, Setting setting, std::vector<Task>& out) {
    if (setting.cache != Cache::kL1) {
      const Cache next = setting.cache == Cache::kL2 ? Cache::kInnerL2 : Cache::kL1;
      return Split(std::move(tasks), {next, setting.is_on_worker}, out);
    }
    std::ranges::move(tasks, std::back_inserter(out));
  }

  // Of the operands that move along the axis, or of those that stay.
  size_t Bytes(const Task& task, size_t axis, bool moving) const {
    size_t bytes = moving ? 0 : PackedBytes(task);
    for (size_t i = 0; i < task.operands.size(); ++i) {
      if (ReadsOn(task, i, axis) == moving) bytes += BytesTouched(work_, task, i);
    }
    return bytes;
  }

  bool MayUseThreads(Setting setting) const {
    return setting.cache != Cache::kL1 && !setting.is_on_worker;
  }

  bool IsLarge(const Task& task, Setting setting) const {
    const size_t axis = task.within.size();
    if (axis == task.loop_axes) return false;
    return Bytes(task, axis, true) > setting.room() / 2 ||
           (MayUseThreads(setting) && EstimatedCycles(task) > cost::kCyclesPerBlockWorker / 8);
  }

  // The fewest iterations of the axis that the task does well with.
  int64_t LeastIterations(const Task& task, size_t axis) const {
    if (!SharesWeights(task, axis)) return 1;
    int64_t other_rows = 1;
    for (size_t other = task.within.size(); other < task.loop_axes; ++other) {
      if (other != axis && SharesWeights(task, other))
        other_rows *= task.operands[0].dims[other].sample();
    }
    const size_t weights = TraitsOf(task).has_far_weights ? SIZE_MAX : Bytes(task, axis, false);
    const int64_t rows = weights <= cost::WeightsInL1()   ? cost::kRowsForTiles
                         : weights <= cost::WeightsInL2() ? cost::kRowsForL2
                                                          : cost::kRowsForMemory;
    return (rows + other_rows - 1) / other_rows;
  }

  bool MayJoin(const Task& task, size_t axis, Setting setting) const {
    if (TraitsOf(task).is_overwritten) return false;
    if (setting.cache == Cache::kL2) return true;
    if (TraitsOf(task).makes_own_blocks) return false;
    if (!IsProduct(task)) return true;
    if (TraitsOf(task).has_far_weights) return false;
    if (setting.cache == Cache::kInnerL2) return Bytes(task, axis, false) <= setting.room();
    const size_t each = Bytes(task, axis, true) / size_t(task.operands[0].dims[axis].sample());
    const int64_t least = LeastIterations(task, axis);
    return least == 1 ||
           (Bytes(task, axis, false) <= setting.room() && each * size_t(least) <= setting.room());
  }

  Group Grow(std::span<const Task> tasks, Group::Member last, const std::vector<bool>& is_taken,
             Setting setting) const {
    Group group(tasks, last);
    const int64_t least_units = MayUseThreads(setting) ? 2 * int64_t(MostWorkers()) : 2;
    // A member moves down past the tasks that stay, so it must not affect them.
    std::unordered_set<size_t> read_by_others, written_by_others;
    for (size_t t = last.task, passed = 0; t-- > 0 && passed < kMaxTasksPassed;) {
      // A later group has taken it further down, past this one.
      if (is_taken[t]) continue;
      const Task& task = tasks[t];
      const bool is_free = std::ranges::none_of(task.written(),
                                                [&](const View& view) {
                                                  return read_by_others.contains(view.array);
                                                }) &&
                           std::ranges::none_of(task.read(), [&](const View& view) {
                             return written_by_others.contains(view.array);
                           });
      bool joins = false;
      for (size_t axis = task.within.size(); is_free && !joins && axis < task.loop_axes; ++axis) {
        joins = MayJoin(task, axis, setting) && group.TryAdding({t, axis}, least_units);
      }
      passed = joins ? 0 : passed + 1;
      if (joins) continue;
      for (const View& view : task.read()) read_by_others.insert(view.array);
      for (const View& view : task.written()) written_by_others.insert(view.array);
    }
    return group;
  }

  std::optional<Group> LargestGroup(std::span<const Task> tasks, size_t last,
                                    const std::vector<bool>& is_taken, Setting setting) const {
    // An axis that is too short to divide would leave the work as large as it is, and one that does
    // not divide evenly would leave threads idle, as a batch of 3 does on 2.
    const auto merit = [&](const Group& group) {
      const Blocks blocks = ChooseBlocks(tasks, group, setting);
      const int64_t count = group.units().sample() / blocks.units.sample(),
                    threads = int64_t(threads_);
      const bool is_even = count % threads == 0 || count >= 2 * cost::kBlocksPerWorker * threads;
      return std::tuple(blocks.workers > 1 && is_even,
                        blocks.units.sample() < group.units().sample(), group.members().size());
    };
    std::optional<Group> best;
    for (size_t axis = tasks[last].within.size(); axis < tasks[last].loop_axes; ++axis) {
      if (!MayJoin(tasks[last], axis, setting)) continue;
      Group group = Grow(tasks, {last, axis}, is_taken, setting);
      if (!best || merit(group) > merit(*best)) best = std::move(group);
    }
    return best;
  }

  struct Blocks {
    Size units;  // in each
    size_t workers = 1, wanted = 1;
    bool overflows = false;  // even one unit does not fit
  };

  // What the members of a group ask of its blocks. Sizes are in the group's units.
  struct Needs {
    size_t bytes = 1;  // that the largest member touches, over all the units
    double cycles = 0;
    int64_t least = 1;      // fewer would starve a product of rows, or leave lanes idle
    int64_t multiple = 1;   // keeps every member's part of a block in whole vectors
    int64_t narrowest = 1;  // fewer would leave the lanes of a large element-wise task idle
  };

  Needs NeedsOf(std::span<const Task> tasks, const Group& group, Setting setting) const {
    Needs needs;
    std::vector<Demand> demands;
    bool is_vectorized_along_units = false;
    for (const Group::Member& member : group.members()) {
      const Task& task = tasks[member.task];
      const int64_t share = group.ShareOf(member).sample();
      const size_t bytes = Bytes(task, member.axis, true);
      needs.bytes = std::max(needs.bytes, bytes);
      const double cycles = EstimatedCycles(task);
      needs.cycles += cycles;
      demands.push_back({(LeastIterations(task, member.axis) + share - 1) / share, cycles});
      // A copy that transposes has vectors on both sides.
      const auto is_contiguous = [&](size_t i) {
        return task.operands[i].strides[member.axis].IsAlways(1);
      };
      if (share >= cost::kLongRow * Lanes() ||
          !(is_contiguous(0) || (task.As<Copying>() && is_contiguous(1))))
        continue;
      needs.multiple = std::lcm(needs.multiple, Lanes() / std::gcd(Lanes(), share));
      is_vectorized_along_units |= TraitsOf(task).vectorizes_loops && bytes > setting.room();
    }
    if (is_vectorized_along_units) {
      const int64_t vectors = setting.cache == Cache::kL2 ? 1 : cost::kLongRow;
      needs.narrowest = std::min(vectors * needs.multiple, group.units().sample());
    }
    needs.least = std::max(LeastUnits(std::move(demands), needs.cycles), needs.narrowest);
    return needs;
  }

  // Chooses the longest block that fits the cache and meets the needs, and then evens the blocks
  // out. For 1,000 units of 1 KiB and a room of 300 KiB, that is 300 units, and then 4 blocks of
  // 250. Two workers get 8 blocks of 125, so that neither waits long for the other.
  Blocks ChooseBlocks(std::span<const Task> tasks, const Group& group, Setting setting) const {
    const int64_t units = group.units().sample();
    const auto [bytes, cycles, least, multiple, narrowest] = NeedsOf(tasks, group, setting);
    // A task alone gains nothing from smaller blocks.
    const Task& last = tasks[group.members()[0].task];
    const bool is_alone = group.members().size() == 1;
    if (is_alone && (setting.cache != Cache::kL2 || TraitsOf(last).makes_own_blocks))
      return {group.units()};

    const int64_t fit = int64_t(double(units) * double(setting.room()) / double(bytes));
    const int64_t longest = std::clamp<int64_t>(std::max(fit, least), 1, units);
    Blocks blocks{longest};
    blocks.overflows = fit == 0 && longest == 1;
    if (MayUseThreads(setting)) {
      // Sharing is worth somewhat shorter blocks than the cache is.
      const int64_t most_workers = std::min(units / ((least + 3) / 4), int64_t(MostWorkers()));
      blocks.wanted = size_t(
          std::max(1.0, std::min(cycles / cost::kCyclesPerBlockWorker, double(most_workers))));
      blocks.workers = std::min(blocks.wanted, threads_);
    }
    const int64_t workers = int64_t(blocks.workers);
    const Size& all = group.units();
    Size count = DividedUp(all, longest);
    if (workers == 1 && (all.is_fixed() || longest == units)) {
      const int64_t even = RoundedUp(DividedUp(units, count.sample()), multiple).sample();
      if (!blocks.overflows) blocks.units = even < units ? even : all;
      return blocks;
    }
    if (workers > 1) count = Greater(count, Lesser(workers * cost::kBlocksPerWorker, all / least));
    // Rounding down keeps what is left over small, since that is not split or shared.
    blocks.units = Greater(narrowest, all / RoundedUp(count, workers));
    if (blocks.units.sample() > multiple)
      blocks.units = Greater(multiple, blocks.units / multiple * multiple);
    // A short block's length matters to the passes within it.
    if (blocks.units.sample() < cost::kLongLoop) blocks.units = blocks.units.sample();
    return blocks;
  }

  void SplitGroup(std::span<const Task> tasks, const Group& group, Setting setting,
                  std::vector<Task>& out) {
    const Blocks blocks = ChooseBlocks(tasks, group, setting);
    const Size count = group.units() / blocks.units;
    const Size rest = group.units() - count * blocks.units;
    std::optional<size_t> loop;
    Setting inside = setting;
    if (!count.IsAlways(1) || blocks.wanted > 1) {
      loop = work_.loops.size();
      work_.loops.push_back({count, blocks.workers, blocks.wanted});
      inside.is_on_worker = setting.is_on_worker || blocks.wanted > 1;
    }
    std::vector<Task> body = OneBlock(tasks, group, 0, blocks.units, loop, inside);
    if (blocks.overflows) {
      Split(std::move(body), inside, out);
    } else {
      Descend(std::move(body), inside, out);
    }
    if (rest.IsAlways(0)) return;
    body = OneBlock(tasks, group, count * blocks.units, rest, std::nullopt, setting);
    if (rest.is_fixed()) return Descend(std::move(body), setting, out);
    // It may be 0 or 1 or more, and to look into it would make a class of each.
    std::ranges::move(body, std::back_inserter(out));
  }

  // The members over `units` from `first` on, and in each iteration of `loop` over the next as
  // many.
  std::vector<Task> OneBlock(std::span<const Task> tasks, const Group& group, const Size& first,
                             const Size& units, std::optional<size_t> loop, Setting setting) {
    struct Shrunk {
      size_t array;
      Size low;
    };
    const size_t depth = tasks[0].within.size();
    std::unordered_map<size_t, std::optional<Shrunk>> shrunk;
    const auto shrink = [&](size_t old) -> std::optional<Shrunk> {
      Array array = work_.arrays[old];
      if (array.home != Array::kScratch || array.depth != depth ||
          group.AccessCount(old) != access_counts_[old])
        return std::nullopt;
      const std::optional<Group::Footprint> footprint = group.FootprintIn(old);
      if (!footprint || footprint->stride < 0) return std::nullopt;
      array.count = units * footprint->stride;
      array.depth += loop.has_value();
      array.is_private = setting.is_on_worker;
      work_.arrays.push_back(array);
      access_counts_.push_back(access_counts_[old]);
      return Shrunk{work_.arrays.size() - 1, footprint->low};
    };

    std::vector<Task> body;
    for (auto member = group.members().rbegin(); member != group.members().rend(); ++member) {
      Task& task = body.emplace_back(tasks[member->task]);
      const Size share = group.ShareOf(*member);
      for (View& view : task.operands) {
        if (!shrunk.contains(view.array)) shrunk[view.array] = shrink(view.array);
        const std::optional<Shrunk> own = shrunk[view.array];
        const Size stride = own ? 0 : view.strides[member->axis] * share * units;
        view = view.Narrowed(member->axis, own ? 0 : first * share, units * share);
        if (own) view.array = own->array, view.offset -= own->low;
        if (loop) view = view.WithAxis(depth, work_.loops[*loop].count, stride);
      }
      if (loop) task.within.push_back(*loop), ++task.loop_axes;
    }
    return body;
  }

  Work& work_;
  const size_t threads_;
  std::vector<size_t> access_counts_;  // by array
};

}  // namespace

void SplitIntoBlocks(Work& work, size_t threads) {
  Blocker blocker(work, threads);
  std::vector<Task> blocked;
  for (auto first = work.tasks.begin(); first != work.tasks.end();) {
    const auto last = std::find_if(first, work.tasks.end(), [&](const Task& task) {
      return task.stage != first->stage || task.within != first->within;
    });
    blocker.Split({std::make_move_iterator(first), std::make_move_iterator(last)},
                  {Cache::kL2, false}, blocked);
    first = last;
  }
  work.tasks = std::move(blocked);
}

}  // namespace ort_recurrent::program
