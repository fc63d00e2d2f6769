// Where a Relu or LeakyRelu is the only reader of a product, the product applies it to the sums in
// its registers. What is left of the activation is a copy, which a later pass removes.
#include <algorithm>
#include <string_view>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

std::optional<kernels::Epilogue> EpilogueOf(const Task& task) {
  const Elementwise* map = task.As<Elementwise>();
  const std::string_view name = map ? map->kernel->name : "";
  if (name == "Relu") return kernels::Epilogue{kernels::Epilogue::kRelu};
  if (name == "LeakyRelu") return kernels::Epilogue{kernels::Epilogue::kLeaky, map->alpha};
  return std::nullopt;
}

}  // namespace

void FuseEpilogues(Work& work) {
  const auto accesses = AccessesOf(work);
  for (size_t t = 0; t < work.tasks.size(); ++t) {
    Task& task = work.tasks[t];
    const std::optional<kernels::Epilogue> epilogue = EpilogueOf(task);
    if (!epilogue || work.ArrayOf(task.operands[1]).home != Array::kScratch) continue;
    const std::vector<Access>& uses = accesses[task.operands[1].array];
    const bool fuses = std::ranges::all_of(uses, [&](const Access& use) {
      const Task& other = work.tasks[use.task];
      return use.writes ? TraitsOf(other).takes_epilogue : use.task == t;
    });
    if (!fuses) continue;
    for (const Access& use : uses) {
      if (use.writes) work.tasks[use.task].epilogue = *epilogue;
    }
    task.operation = Copying{};
  }
}

}  // namespace ort_recurrent::program
