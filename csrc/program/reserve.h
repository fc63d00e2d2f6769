// The plans and the memory of one caller, set aside so that its calls neither allocate nor lock.
//
// The caller makes each call once while `is_filling`. Any other call still works, but goes to the
// node's own plans.
#pragma once

#include <array>
#include <memory_resource>

#include "program/plan/cache.h"

namespace ort_recurrent::program {

class Reserve final : public std::pmr::memory_resource {
 public:
  // As PlanCache::Find.
  std::shared_ptr<const BoundPlan> Find(PlanCache& plans, const PlanRequest& request,
                                        bool any_length);

  bool is_filling = false;
  // While it fills: whether new plans are made for their sizes alone, which is fastest.
  bool wants_exact = false;

 private:
  struct Kept {
    const PlanCache* owner;
    Ints numbers;
    std::shared_ptr<const BoundPlan> plan;
  };
  // A block that is not in use holds the address of the next.
  struct FreeBlock {
    FreeBlock* next;
  };

  void* do_allocate(size_t bytes, size_t alignment) override;
  void do_deallocate(void* block, size_t bytes, size_t alignment) override;
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }

  PlanKey key_;                                  // of the last request; it keeps its memory
  std::unordered_multimap<size_t, Kept> plans_;  // by hash
  std::vector<Buffer> blocks_;
  std::array<FreeBlock*, 64> free_{};  // by the logarithm of their size
};

// Returns where a call gets its small lists from.
inline std::pmr::memory_resource* MemoryOf(Reserve* reserve) {
  return reserve ? reserve : std::pmr::new_delete_resource();
}

}  // namespace ort_recurrent::program
