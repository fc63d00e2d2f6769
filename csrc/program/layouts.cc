// Most instructions leave an image's layout as it is, and so does a convolution that keeps about as
// many channels. Registers that those join are one *stage*, and get one layout.
//
// With its channels last, a convolution fills its vectors with outputs, and with them first, with
// positions. So 64 channels are better last, and 4 first. But the ports have theirs first, and each
// change costs a transposition. So each stage in turn takes the layout that costs less, given those
// of its neighbours.
#include "program/layouts.h"

#include <algorithm>
#include <numeric>

#include "base/cost.h"
#include "program/instructions/filters.h"
#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

// One stage's choice may tip another's.
constexpr int kRounds = 2;

// Whether it computes on whole images, or looks only at their shapes.
bool ReadsAll(const Instruction& instruction) {
  const std::string& name = instruction.name;
  const bool joins_channels = name == "Concat" && instruction.integers == Ints{1};
  return ElementwiseOpcode(name) || ConvolutionOpcode(name) || name == "GridSample" ||
         name == "Shape" || joins_channels;
}

const Filters* FiltersOf(const Instruction& instruction) {
  if (!ConvolutionOpcode(instruction.name)) return nullptr;
  return static_cast<const Filters*>(instruction.packed.get());
}

class LayoutChooser {
 public:
  explicit LayoutChooser(const Program& program)
      : program_(program), parents_(program.register_count), stages_(program.register_count) {
    std::iota(parents_.begin(), parents_.end(), 0);
    for (const Instruction& instruction : program.instructions) JoinStages(instruction);
    for (const BackEdge& edge : program.back_edges) Join(edge.input, edge.source);
    for (const Instruction& instruction : program.instructions) AddConvolution(instruction);
    for (const Instruction& instruction : program.instructions) AddSampling(instruction);
    AddEdges();
  }

  std::vector<ImageLayout> Choose() {
    for (int round = 0; round < kRounds; ++round) {
      for (auto stage = stages_.rbegin(); stage != stages_.rend(); ++stage) Reconsider(*stage);
    }
    std::vector<ImageLayout> layouts;
    for (size_t r = 0; r < program_.register_count; ++r) layouts.push_back(StageOf(r).layout);
    // An input that may be read only in part, as a cache is, is not worth transposing whole.
    for (const Instruction& instruction : program_.instructions) {
      if (ReadsAll(instruction)) continue;
      for (const int64_t operand : instruction.operands) {
        if (size_t(operand) < program_.inputs.size()) layouts[size_t(operand)] = ImageLayout::kAny;
      }
    }
    return layouts;
  }

 private:
  struct Stage {
    struct Neighbour {
      const Stage* stage;
      double cycles;  // if their layouts differ
    };

    ImageLayout layout = ImageLayout::kAny;  // until a convolution touches it
    int64_t channels = 0;
    double cycles_if_first = 0, cycles_if_last = 0;  // for each position
    std::vector<Neighbour> neighbours;
  };

  size_t RootOf(size_t r) {
    while (parents_[r] != r) r = parents_[r] = parents_[parents_[r]];
    return r;
  }
  Stage& StageOf(size_t r) { return stages_[RootOf(r)]; }
  void Join(size_t a, size_t b) { parents_[RootOf(a)] = RootOf(b); }

  void JoinStages(const Instruction& instruction) {
    const Filters* const filters = FiltersOf(instruction);
    const bool keeps_width = filters && filters->may_have_width_lanes &&
                             std::max(filters->inputs, filters->outputs) <=
                                 2 * std::min(filters->inputs, filters->outputs);
    if (keeps_width || instruction.name == "GridSample")
      Join(size_t(instruction.operands[0]), instruction.first_result);
    if (!KeepsLayout(instruction.name)) return;
    for (const int64_t operand : instruction.operands) {
      const bool is_constant =
          size_t(operand) < program_.inputs.size() && program_.inputs[size_t(operand)].kept;
      if (operand >= 0 && !is_constant) Join(size_t(operand), instruction.first_result);
    }
  }

  void AddConvolution(const Instruction& instruction) {
    const Filters* const filters = FiltersOf(instruction);
    if (!filters) return;
    Stage &from = StageOf(size_t(instruction.operands[0])), &to = StageOf(instruction.first_result);
    const int64_t inputs = filters->groups * filters->inputs,
                  outputs = filters->groups * filters->outputs;
    from.layout = to.layout = ImageLayout::kChannelsLast;
    from.channels = std::max(from.channels, inputs);
    to.channels = std::max(to.channels, outputs);

    const double terms = double(filters->height * filters->width * filters->inputs);
    const int64_t vectors = filters->is_depthwise()
                                ? DividedUp(outputs, Lanes()).sample()
                                : filters->groups * DividedUp(filters->outputs, Lanes()).sample();
    const double by_channel = terms * double(vectors) / cost::kMultiplyAddsPerCycle;
    const double slowness =
        filters->is_depthwise() ? cost::kDepthwiseAlongWidth : cost::kProductAlongWidth;
    const double by_width =
        slowness * terms * double(outputs) / double(Lanes()) / cost::kMultiplyAddsPerCycle;
    to.cycles_if_last += by_channel;
    to.cycles_if_first +=
        filters->may_have_width_lanes ? by_width : by_channel + Transposing(outputs);
    if (&from == &to) return;
    from.neighbours.push_back({&to, Transposing(inputs)});
    to.neighbours.push_back({&from, Transposing(inputs)});
  }

  // It reads a few places of each channel, so they had best lie together.
  void AddSampling(const Instruction& instruction) {
    if (instruction.name != "GridSample") return;
    Stage& stage = StageOf(instruction.first_result);
    stage.layout = ImageLayout::kChannelsLast;
    stage.cycles_if_first += 2 * Transposing(std::max(stage.channels, Lanes()));
  }

  // Ports have their channels first. A Transpose is most likely there to put them last.
  void AddEdges() {
    const auto favour_first = [&](size_t r) {
      StageOf(r).cycles_if_last += Transposing(StageOf(r).channels);
    };
    const auto favour_last = [&](size_t r) {
      StageOf(r).cycles_if_first += Transposing(StageOf(r).channels);
    };
    for (const size_t input : program_.run_time_inputs) favour_first(input);
    for (const OutputPort& port : program_.outputs) {
      if (port.kind != OutputPort::kState) favour_first(port.source);
    }
    for (const Instruction& instruction : program_.instructions) {
      if (instruction.name != "Transpose") continue;
      favour_last(size_t(instruction.operands[0]));
      favour_last(instruction.first_result);
    }
  }

  static double Transposing(int64_t channels) {
    return cost::kCyclesToTranspose * double(channels);
  }

  static void Reconsider(Stage& stage) {
    if (stage.layout == ImageLayout::kAny) return;
    double if_first = stage.cycles_if_first, if_last = stage.cycles_if_last;
    for (const auto& [other, cycles] : stage.neighbours)
      (other->layout == ImageLayout::kChannelsLast ? if_first : if_last) += cycles;
    stage.layout = if_first < if_last ? ImageLayout::kChannelsFirst : ImageLayout::kChannelsLast;
  }

  const Program& program_;
  std::vector<size_t> parents_;  // by register; those of a stage lead to one root
  std::vector<Stage> stages_;    // by root
};

}  // namespace

bool KeepsLayout(const std::string& name) {
  static const char* const kKeeping[] = {"AveragePool", "Choose", "Concat", "LayerNorm", "MaxPool",
                                         "Pad",         "Resize", "Slice",  "Softmax"};
  return ElementwiseOpcode(name) || std::ranges::count(kKeeping, name);
}

std::vector<ImageLayout> ChooseLayouts(const Program& program) {
  return LayoutChooser(program).Choose();
}

}  // namespace ort_recurrent::program
