#include "program/plan/print.h"

#include <algorithm>
#include <cmath>
#include <map>

namespace ort_recurrent::program {
namespace {

// By Stage, and by Array::Home.
constexpr const char* kStageTitles[] = {"once", "for each chunk", "between plans", "at the end"};
constexpr const char* kHomeNames[] = {"tmp", "state", "line", "port", "const"};

// A size that differs from call to call shows the sample's value, and a star.
std::string SizeText(const Size& size) { return Join(size, size.is_fixed() ? "" : "*"); }

const char* EpilogueText(const kernels::Epilogue& epilogue) {
  const bool is_relu = epilogue.low == 0 && std::isinf(epilogue.high);
  const char* const by_kind[] = {"", is_relu ? " then Relu" : " then Clip", " then LeakyRelu",
                                 " then HardSwish"};
  return by_kind[epilogue.kind];
}

class Printer {
 public:
  Printer(const Work& work, const Program& program) : work_(work), program_(program) {}

  std::string Text() {
    const Task* previous = nullptr;
    for (const Task& task : work_.tasks) {
      const bool is_same_stage = previous && previous->stage == task.stage;
      if (!is_same_stage) AddLine(0, Join(kStageTitles[size_t(task.stage)], ":"));
      size_t depth = 0;
      if (is_same_stage)
        depth =
            size_t(std::ranges::mismatch(task.within, previous->within).in1 - task.within.begin());
      for (; depth < task.within.size(); ++depth)
        AddLine(depth + 1, LoopText(work_.loops[task.within[depth]]));
      AddLine(depth + 1, TaskText(task));
      previous = &task;
    }
    return text_;
  }

 private:
  void AddLine(size_t depth, const std::string& line) {
    text_ += Join(std::string(2 * depth, ' '), line, "\n");
  }

  // Arrays are numbered as they appear, so that one which a pass drops renames few others.
  std::string NameOf(size_t index) {
    const Array& array = work_.arrays[index];
    if (array.home == Array::kPort) return Join(kHomeNames[array.home], array.port);
    std::map<size_t, size_t>& numbers = numbers_[array.home];
    return Join(kHomeNames[array.home], numbers.try_emplace(index, numbers.size()).first->second);
  }

  std::string GuardText(const Guard& guard) {
    return Join(guard.wanted ? "if " : "unless ", NameOf(guard.flag));
  }

  std::string LoopText(const SharedLoop& loop) {
    if (loop.guard) return Join(GuardText(*loop.guard), ":");
    if (loop.wanted == 1) return Join(SizeText(loop.count), " times:");
    return Join(SizeText(loop.count), " times, on ", loop.workers, " of ", loop.wanted,
                " useful threads:");
  }

  // Each axis is size:stride. A slash ends the shared loops, and a bar starts the own axes.
  std::string ViewText(const Task& task, const View& view) {
    std::string text = NameOf(view.array);
    if (!view.offset.IsAlways(0))
      text += Join(view.offset.sample() >= 0 ? "+" : "", SizeText(view.offset));
    const DataType type = work_.ArrayOf(view).type;
    if (type != DataType::kFloat32) text += Join(" ", ToString(type));
    text += "[";
    for (size_t axis = 0; axis < view.rank(); ++axis) {
      if (axis > 0) text += " ";
      if (axis > 0 && axis == task.within.size()) text += "/ ";
      if (axis == task.loop_axes) text += "| ";
      text += Join(SizeText(view.dims[axis]), ":", SizeText(view.strides[axis]));
    }
    return text + "]";
  }

  std::string ViewsText(const Task& task, std::span<const View> views) {
    std::string text;
    for (const View& view : views) text += Join(text.empty() ? "" : ", ", ViewText(task, view));
    return text;
  }

  std::string TaskText(const Task& task) {
    std::string text = Join("t", &task - work_.tasks.data(), " ", ViewsText(task, task.written()));
    text += Join(" = ", TraitsOf(task).name, "(", ViewsText(task, task.read()), ")");
    text += EpilogueText(task.epilogue);
    // Once guards are loops, those say it.
    if (task.within.empty()) {
      for (const Guard& guard : task.guards) text += Join(" ", GuardText(guard));
    }
    text += Join("  ~", std::llround(EstimatedCycles(task)), " cycles");
    if (!task.instruction) return text;
    const Instruction& instruction = program_.instructions[*task.instruction];
    return Join(text, ", for ", instruction.name, " r", instruction.first_result);
  }

  const Work& work_;
  const Program& program_;
  std::map<Array::Home, std::map<size_t, size_t>> numbers_;
  std::string text_;
};

}  // namespace

std::string RequestText(const PlanSizes& request) {
  std::string text =
      Join(SizeText(request.steps), " step(s) in chunks of ", SizeText(request.chunk_steps));
  for (size_t port = 0; port < request.inputs.size(); ++port) {
    std::string shape;
    for (const Size& size : request.inputs[port].shape)
      shape += Join(shape.empty() ? "" : ", ", SizeText(size));
    text += Join(", port", port, " [", shape, "]");
  }
  return text;
}

std::string ArenasText(const Arenas& arenas) {
  return Join("scratch: ", SizeText(arenas.shared), " bytes, and ", SizeText(arenas.each_worker),
              " for each worker\n");
}

std::string WorkText(const Work& work, const Program& program) {
  return Printer(work, program).Text();
}

}  // namespace ort_recurrent::program
