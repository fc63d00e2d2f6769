// Finds tasks whose loops can be fused. One loop of each task is cut into the same number of tiles,
// here called units. The tasks may share that loop if no unit needs what another writes.
//
// A product over 60 x 96 rows and an activation over 368,640 elements share 5,760 units: of one
// row, and of 64 elements.
#pragma once

#include <unordered_map>

#include "program/task.h"

namespace ort_recurrent::program {

class Group {
 public:
  struct Member {
    size_t task;
    size_t axis;
  };

  // The part of an array that the first unit touches. Each later unit is `stride` further on.
  struct Footprint {
    Size low, stride;
  };

  // `tasks` are all within the same loops.
  Group(std::span<const Task> tasks, Member last);

  // Adds a task that comes before all of the members, if that leaves at least `least_units`.
  bool TryAdding(Member member, int64_t least_units);

  // Returns the group's footprint in an array, or nothing if the units overlap there.
  std::optional<Footprint> FootprintIn(size_t array) const;
  size_t AccessCount(size_t array) const {
    return uses_.contains(array) ? uses_.at(array).size() : 0;
  }
  // Returns how many iterations of the member's loop make one unit.
  Size ShareOf(const Member& member) const { return CountOf(member) / units_; }

  const Size& units() const { return units_; }
  // The members are in reverse order of their tasks.
  const std::vector<Member>& members() const { return members_; }

 private:
  struct Use {
    Member member;
    size_t operand;
  };

  const Size& CountOf(const Member& member) const {
    return tasks_[member.task].operands[0].dims[member.axis];
  }
  void Add(Member member);
  bool IsSafe(size_t array) const;

  std::span<const Task> tasks_;
  std::vector<Member> members_;
  Size units_;
  std::unordered_map<size_t, std::vector<Use>> uses_;  // by array
};

}  // namespace ort_recurrent::program
