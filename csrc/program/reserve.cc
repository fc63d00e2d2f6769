#include "program/reserve.h"

#include <bit>
#include <utility>

namespace ort_recurrent::program {
namespace {

size_t SizeClassOf(size_t bytes) { return size_t(std::bit_width(std::max(bytes, kCacheLine) - 1)); }

}  // namespace

std::shared_ptr<const BoundPlan> Reserve::Find(PlanCache& plans, const PlanRequest& request,
                                               bool any_length) {
  key_.Assign(plans.program(), request, any_length);
  for (auto [kept, end] = plans_.equal_range(key_.hash); kept != end; ++kept) {
    if (kept->second.owner == &plans && kept->second.numbers == key_.numbers)
      return kept->second.plan;
  }
  if (!is_filling) return plans.Find(request, any_length);
  std::shared_ptr<const BoundPlan> plan =
      wants_exact ? plans.MakeExact(request, any_length) : plans.Find(request, any_length);
  plans_.emplace(key_.hash, Kept{&plans, key_.numbers, plan});
  return plan;
}

void* Reserve::do_allocate(size_t bytes, size_t) {
  const size_t size_class = SizeClassOf(CheckedProduct(bytes, 1));
  FreeBlock*& first = free_[size_class];
  if (first) return std::exchange(first, first->next);
  return blocks_.emplace_back(size_t{1} << size_class).data();
}

void Reserve::do_deallocate(void* block, size_t bytes, size_t) {
  FreeBlock*& first = free_[SizeClassOf(bytes)];
  first = new (block) FreeBlock{first};
}

}  // namespace ort_recurrent::program
