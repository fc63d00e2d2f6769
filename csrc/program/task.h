// Describes a program's work as data: tasks on views of arrays. Instructions lower to it, the
// passes in plan/ rearrange it, and run/ turns it into kernel calls.
//
// A task is a small operation inside loops. Its operands all start with the same `loop_axes`, whose
// iterations are independent, and go on with axes of their own. A matrix product, for one, loops
// over rows, and a row of its result has the columns as its own axis. So to run a task for many
// steps is to give it one more loop, and to run it in blocks is to split one.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <variant>

#include "kernels/arrays.h"
#include "linear/level_matrix.h"
#include "program/view.h"
#include "rnn/sequence.h"

namespace ort_recurrent::program {

class TensorIterator;

inline const kernels::ArrayKernels& ArrayKernels() { return *kernels::ThisCpu().target->arrays; }
inline int64_t Lanes() { return int64_t(kernels::ThisCpu().target->f32.lanes); }
// Whether a product with so many columns may read past the last of them.
inline bool ReadsPastColumns(const Size& columns) {
  return !ArrayKernels().masks_last_panel && (!columns.is_fixed() || columns.sample() % Lanes());
}

// How often an array's values change.
enum class Changes : uint8_t { kNever, kByCall, kByStep };

struct Array {
  enum Home : uint8_t { kScratch, kState, kDelayLine, kPort, kConstant };

  Size bytes() const { return count * int64_t(SizeOf(type)); }
  size_t sample_bytes() const { return size_t(count.sample()) * SizeOf(type); }
  // All others end in padding, which a kernel may read.
  bool lacks_padding() const { return home == kPort && !is_lent; }

  Home home = kScratch;
  DataType type = DataType::kFloat32;
  Size count = 0;
  Changes changes = Changes::kNever;
  // It follows from constants alone, but is computed in each call, unless the planner needs it.
  bool is_deferred = false;
  Size step_stride = 0;  // from one step's values to the next's
  Size remembered = 0;   // of a delay line: the elements at its end that the next chunk needs
  size_t port = 0;
  bool is_lent = false;  // see lent_caches.h
  // Of a constant. A port that never changes has it too, but only while the plan is made.
  const void* data = nullptr;
  std::shared_ptr<const Buffer> owner{};  // of `data`, if that is the plan's
  // Integers that are worked out from sizes are constants too. `data` has the sample's, and these
  // are the entries that differ from call to call.
  bool follows_sizes = false;
  std::map<int64_t, Size> formulas{};

  // Scratch is reused in each iteration of this many loops around its tasks.
  size_t depth = 0;
  bool is_private = false;  // each worker has its own
  Size arena_offset = 0;    // in bytes
};

// The operations, each with its operands. Their own axes are in brackets.

// out, in. It converts between their types.
struct Copying {};

// out, in. A copy in one piece, with the gaps between the places that are wanted. Later tasks write
// those again, so it must stay before them.
struct CopyingWithGaps {};

// out [2], first, second.
struct Zipping {};

// out, then one to three operands.
struct Elementwise {
  const kernels::ElementwiseKernel* kernel;
  float alpha = 0, beta = 0;
};

// out, then operands of any type, one element at a time. The first two may have an axis of their
// own.
struct ScalarWork {
  struct Line {
    int64_t count, stride, out_stride;
  };

  void (*run)(kernels::Operands, Line);
  // The same function of one or two integers that are sizes, or null.
  Size (*on_sizes)(const Size&, const Size&) = nullptr;
};

// out, in [contiguous columns]. For a softmax, out has the columns too.
struct RowReducing {
  void (*run)(const kernels::RowReduction&, kernels::Operands);
  Size divisor = 1;
  void (*run_in_lanes)(const kernels::RowReduction&, kernels::Operands) = nullptr;
};

// out [lanes], in [columns, lanes].
struct ReducingInLanes {
  RowReducing reducing;
};

// out, x [taps, taps], and for a weighted sum also weights [taps, taps] and a bias.
struct TapReducing {
  void (*run)(const kernels::Stencil&, kernels::Operands);
  Size divisor = 1;
};

// out [columns], a [terms...], b [terms..., columns] or [terms..., panels, lanes], and perhaps an
// addend [columns].
struct Contracting {
  const kernels::Contraction::Band* bands = nullptr;  // of the panels of b, if they are mostly zero
};

// out, a [contiguous terms], b [contiguous terms].
struct Dotting {};

// How a window moves along an axis: at position j, its tap k reads start + j * step + k * tap_step.
struct Slide {
  Size count, taps;
  Size start, step = 1, tap_step = 1;
  // The padding whose taps an average counts.
  Size counted_before = 0, counted_after = 0;
};

// Windows that may hang over the edges of an image. The taps there are left out, so it is one task
// whatever the sizes are. Its first operands are out [channels] and the whole image [H, W,
// channels]. The address of the last is the number of the position, counted line by line.
struct Windows {
  Slide down, across;
};

// A product on Windows, with weights [taps, taps, inputs, panels, lanes] and a bias [columns].
struct Convolving {
  Windows windows;
};

// A stencil on Windows. A weighted sum has weights [taps, taps, channels] and a bias [channels].
struct WindowReducing {
  Windows windows;
  void (*run)(const kernels::Stencil&, kernels::Operands);
  bool averages = false;
};

// out [whole panels], x [contiguous inputs], and with `levels` a Quantization [2].
struct Multiplying {
  const Matrix<float>* matrix;
  const std::vector<float>* bias;
  const LevelMatrix* levels = nullptr;  // that owns the matrix
  const Matrix<float>* next = nullptr;  // of the next such task, if both are far from the core
};

// out, table [entries], index.
struct Gathering {};

// out [elements], x [elements], indices [points, axes], updates [points, contiguous entry]. It
// copies x, and then writes an entry at each point.
struct Scattering {
  Sizes dims, strides;           // of x and of out
  std::optional<size_t> loan{};  // whose memory both are, so that nothing is copied
};

// out [channels], x [channels, height, width], grid [2].
struct Sampling {
  kernels::GridMode mode;
};

// out [entries], x [entries].
struct Resizing {
  kernels::ResizeMode mode;
  float scale;  // 0 for the ratio of their sizes
};

// out [count], estimate [count], x [samples]. It copies the estimate, unless a sample is not
// finite.
struct Repairing {
  std::function<void(std::span<const float> x, std::span<float> out)> compute;
};

// The tensors that `roles` names, each [steps, directions, features]. The loops are the rows.
struct Recurring {
  using Member = Strided Sequence<float>::*;
  struct Role {
    Member tensor;  // null for the projected x
    size_t layer = 0;
  };

  // Of the sample. There is one, or two that are alike and independent.
  std::vector<std::shared_ptr<const Sequence<float>>> layers;
  std::vector<Role> roles;
  Size steps;
};

// The same for one layer, with each tensor [steps, directions, features, lanes].
struct RecurringInLanes {
  Recurring recurring;
};

// The operands of kernels::LinearAttention: output [tokens, queries, width], the states [depth,
// width], query [tokens, queries, depth], and the others [tokens, entries].
struct Attending {
  bool decays, corrects;
  float scale;
};

// Another program. Its results and its inputs are packed into a few operands, each [elements].
struct Calling {
  struct Part {
    size_t operand;
    Size offset;
    DataType type;
    Sizes shape;
  };

  const TensorIterator* callee;
  std::vector<Part> outputs, inputs;
};

using Operation =
    std::variant<Copying, CopyingWithGaps, Zipping, Elementwise, ScalarWork, RowReducing,
                 ReducingInLanes, TapReducing, Contracting, Dotting, Convolving, WindowReducing,
                 Multiplying, Gathering, Scattering, Sampling, Resizing, Repairing, Recurring,
                 RecurringInLanes, Attending, Calling>;

// Holds where a flag, which is an array of one float, is true; or where it is false.
struct Guard {
  size_t flag;
  bool wanted;

  bool operator==(const Guard&) const = default;
};

// When a task runs: at the start of a plan; for each chunk of steps; and at its end, either to
// carry the states over to another plan or to finish the call.
enum class Stage : uint8_t { kFirst, kChunk, kCarry, kLast };
inline constexpr size_t kStageCount = 4;
inline constexpr size_t kMaxOperands = 8;

struct Task {
  template <class T>
  const T* As() const {
    return std::get_if<T>(&operation);
  }
  std::span<const View> written() const { return std::span(operands).first(results); }
  std::span<const View> read() const { return std::span(operands).subspan(results); }

  Operation operation;
  std::vector<View> operands;  // the results first
  size_t loop_axes;
  size_t results = 1;
  Stage stage = Stage::kChunk;
  kernels::Epilogue epilogue{};
  // The loops that it shares with its neighbours, outermost first. They run its first axes.
  std::vector<size_t> within{};
  std::vector<Guard> guards{};          // it runs only if they all hold
  std::optional<size_t> instruction{};  // that it was lowered from
};

struct SharedLoop {
  Size count;
  size_t workers = 1;
  size_t wanted = 1;             // workers that it is large enough for
  std::optional<Guard> guard{};  // then it has one iteration, or none
};

struct Work {
  const Array& ArrayOf(const View& view) const { return arrays[view.array]; }

  std::vector<Array> arrays;
  std::vector<Task> tasks;  // in the order that they run
  std::vector<SharedLoop> loops;
  // Whether the program has so many weights that none stay in L2 from one use to the next.
  bool has_far_weights = false;
};

// Puts the loops that the task runs itself in its result's order, and merges those that allow it.
void MergeLoops(Task& task);

// Traits are all that the passes know of a kind of task. Every default is safe.
struct Traits {
  const char* name;
  double cycles_per_iteration;
  // Some values of its operands are an error, so it must stay in its branch.
  bool can_fail = true;
  // It reads an element of an operand before it writes that element of its result.
  bool works_in_place = false;
  // It can apply an Epilogue to its results while they are in registers.
  bool takes_epilogue = false;
  // It fills its vectors from its innermost loop, so a narrow block leaves lanes idle.
  bool vectorizes_loops = false;
  // It divides its work by the caches itself.
  bool makes_own_blocks = false;
  // Later tasks overwrite some of its results, so it must stay out of their blocks.
  bool is_overwritten = false;
  // A bit for each operand that it may read up to a vector past the end of.
  unsigned overread_operands = 0;
  // A product has weights that its rows share: as an operand, or in matrices that it holds.
  std::optional<size_t> weights_operand{};
  size_t packed_bytes = 0;
  bool has_far_weights = false;  // however few, they are not in L2
  // Whether any sizes that the operation itself holds are fixed.
  bool has_fixed_sizes = true;
  // Its second operand is a whole image, of which each position reads a little.
  const Windows* windows = nullptr;
};

Traits TraitsOf(const Task& task);

// Whether a kernel may read up to a vector past the operand's last element.
bool ReadsPastEnd(const Task& task, size_t operand);

// These are for the sample, and for one iteration of the shared loops.
// Whether a step along a loop reaches other elements of an operand, and how many bytes of it the
// task touches.
bool ReadsOn(const Task& task, size_t operand, size_t axis);
size_t BytesTouched(const Work& work, const Task& task, size_t operand);
double Iterations(const Task& task);
double EstimatedCycles(const Task& task);
// Returns the size of the packed matrices that the task holds, which are not among its operands.
size_t PackedBytes(const Task& task);
bool IsProduct(const Task& task);

// Whether only its addresses, if anything, differ from call to call.
bool HasFixedKernel(const Task& task);

}  // namespace ort_recurrent::program
