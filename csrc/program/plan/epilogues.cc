// Where a cheap activation is all that reads a product or a stencil, that applies it to the sums in
// its registers. What is left of the activation is a copy, which a later pass removes.
// The activation may be two tasks, as hard swish is: x * HardSigmoid(x).
#include <algorithm>
#include <cmath>
#include <string_view>

#include "program/plan/accesses.h"
#include "program/plan/passes.h"

namespace ort_recurrent::program {
namespace {

using kernels::Epilogue;

std::string_view FunctionOf(const Task& task) {
  const Elementwise* const elementwise = task.As<Elementwise>();
  return elementwise ? elementwise->kernel->name : "";
}

class EpilogueFuser {
 public:
  explicit EpilogueFuser(Work& work) : work_(work), accesses_(AccessesOf(work)) {}

  void Run() {
    for (Task& task : work_.tasks) {
      if (const std::optional<Activation> found = ActivationEndingIn(task)) Fuse(task, *found);
    }
    RemoveDeadTasks(work_);
  }

 private:
  struct Activation {
    Epilogue epilogue;
    View x;
    size_t reads = 1;  // of x
  };

  std::optional<float> ScalarIn(const View& view) const {
    const Array& array = work_.ArrayOf(view);
    if (array.home != Array::kConstant || !array.count.IsAlways(1)) return std::nullopt;
    return *static_cast<const float*>(array.data);
  }

  // Returns the task that computes the view, if nothing else touches it but its one reader.
  const Task* OnlyWriterOf(const View& view) const {
    const std::vector<Access>& uses = accesses_[view.array];
    if (work_.ArrayOf(view).home != Array::kScratch || uses.size() != 2) return nullptr;
    const Task& writer = work_.tasks[uses[0].task];
    return IsSamePlace(writer.operands[0], view) ? &writer : nullptr;
  }

  std::optional<Activation> ClipIn(const Task& task) const {
    if (FunctionOf(task) == "Relu")
      return {{{.kind = Epilogue::kClip, .high = INFINITY}, task.operands[1]}};
    if (FunctionOf(task) != "Clip") return std::nullopt;
    const std::optional<float> low = ScalarIn(task.operands[2]), high = ScalarIn(task.operands[3]);
    if (!low || !high) return std::nullopt;
    return {{{.kind = Epilogue::kClip, .low = *low, .high = *high}, task.operands[1]}};
  }

  // For x * gate.
  std::optional<Activation> HardSwishIn(const View& x, const View& gate) const {
    const Task* const last = OnlyWriterOf(gate);
    if (!last || FunctionOf(*last) != "HardSigmoid" || !IsSamePlace(last->operands[1], x))
      return std::nullopt;
    const Elementwise& line = *last->As<Elementwise>();
    return {{{Epilogue::kHardSwish, line.alpha, line.beta, 0, 1}, x, 2}};
  }

  std::optional<Activation> ActivationEndingIn(const Task& task) const {
    if (FunctionOf(task) == "LeakyRelu")
      return {{{Epilogue::kLeaky, task.As<Elementwise>()->alpha}, task.operands[1]}};
    if (FunctionOf(task) != "Mul") return ClipIn(task);
    const std::optional<Activation> found = HardSwishIn(task.operands[1], task.operands[2]);
    return found ? found : HardSwishIn(task.operands[2], task.operands[1]);
  }

  void Fuse(Task& last, const Activation& activation) {
    if (work_.ArrayOf(activation.x).home != Array::kScratch) return;
    const std::vector<Access>& uses = accesses_[activation.x.array];
    const auto declines = [&](const Access& use) {
      return use.writes && !TraitsOf(work_.tasks[use.task]).takes_epilogue;
    };
    if (size_t(std::ranges::count(uses, false, &Access::writes)) != activation.reads) return;
    if (std::ranges::any_of(uses, declines)) return;
    for (const Access& use : uses) {
      if (use.writes) work_.tasks[use.task].epilogue = activation.epilogue;
    }
    last.operation = Copying{};
    last.operands = {last.operands[0], activation.x};
  }

  Work& work_;
  const std::vector<std::vector<Access>> accesses_;
};

}  // namespace

void FuseEpilogues(Work& work) { EpilogueFuser(work).Run(); }

}  // namespace ort_recurrent::program
