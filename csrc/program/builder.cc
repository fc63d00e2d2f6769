#include "program/builder.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "program/known_sizes.h"
#include "program/run/routine.h"

namespace ort_recurrent::program {
namespace {

// Beyond this, a plan computes its constants in each call rather than keep them.
constexpr size_t kMaxKnownBytes = size_t{64} << 20;
// Likewise for one array.
constexpr int64_t kMostFoldedCount = 1 << 19;
static_assert(kMostFoldedCount >= kMaxKnownCount);
// Sizes and conditions have no more elements than this, and are always kept.
constexpr int64_t kAlwaysKnownCount = 64;

template <class Kernel>
const Kernel* FindKernel(const Kernel* list, const std::string& name) {
  while (list->name && name != list->name) ++list;
  return list->name ? list : nullptr;
}

// Whether the operand has one value for each of many pairs or triples along `inner`, as a gain has
// for complex numbers. Such rows would use two lanes, so it is better written out for each.
bool IsForEachPair(const View& operand, size_t inner) {
  const Size& count = operand.dims[inner];
  return (count.IsAlways(2) || count.IsAlways(3)) && operand.strides[inner].IsAlways(0) &&
         operand.SampleReach() >= Lanes();
}

void MakeConstant(Array& array) {
  array.home = Array::kConstant;
  array.owner = std::make_shared<const Buffer>(array.sample_bytes() + kernels::kMaxVectorBytes);
  array.data = array.owner->data();
  std::memset(array.owner->data() + array.sample_bytes(), 0, kernels::kMaxVectorBytes);
}

}  // namespace

const kernels::ElementwiseKernel* FindElementwise(const std::string& name) {
  return FindKernel(ArrayKernels().elementwise, name);
}

const kernels::ElementwiseKernel* FindChain(const char* first, const char* second) {
  return FindKernel(ArrayKernels().chains, Join(first, "+", second));
}

const kernels::ReductionKernel* FindReduction(const std::string& name) {
  return FindKernel(ArrayKernels().reductions, name);
}

size_t Builder::Add(Array array) {
  work.arrays.push_back(std::move(array));
  return work.arrays.size() - 1;
}

View Builder::Allocate(const Sizes& shape, const Order& order, DataType type) {
  Array array{.type = type, .count = CountOf(shape)};
  array.is_deferred =
      !array.count.is_fixed() ||
      array.count.sample() > (known_bytes_ > kMaxKnownBytes ? kAlwaysKnownCount : kMostFoldedCount);
  if (array.is_deferred) array.changes = Changes::kByCall;
  return View::Dense(Add(array), shape, order);
}

View Builder::Constant(const void* data, const Sizes& shape, DataType type) {
  const Array array{.home = Array::kConstant, .type = type, .count = CountOf(shape), .data = data};
  return View::Dense(Add(array), shape, PlainOrder(shape.size()));
}

View Builder::Literal(const void* data, const Sizes& shape, DataType type) {
  Pinned(shape);
  const View view = Constant(nullptr, shape, type);
  Array& array = work.arrays.back();
  MakeConstant(array);
  if (array.count != 0) std::memcpy(array.owner->data(), data, array.sample_bytes());
  return view;
}

View Builder::LiteralSizes(SizeSpan values, const Sizes& shape) {
  const View view = Literal(RealSizes()(values).data(), shape, DataType::kInt64);
  Array& array = work.arrays.back();
  for (size_t i = 0; i < values.size(); ++i) {
    if (!values[i].is_fixed()) array.formulas[int64_t(i)] = values[i];
  }
  array.follows_sizes = !array.formulas.empty();
  return view;
}

void Builder::Emit(Task task) {
  const auto is_empty = [](const View& view) { return view.count() == 0; };
  if (std::ranges::all_of(task.written(), is_empty)) return;
  if (work.tasks.size() == kMaxTasks) Fail("it needs more than the limit of ", kMaxTasks, " tasks");
  Changes changes = Changes::kNever;
  bool is_from_constants = true, follows_sizes = false;
  for (const View& view : task.operands) {
    changes = std::max(changes, ChangesOf(view));
    is_from_constants &= IsFromConstants(view);
    follows_sizes |= work.ArrayOf(view).follows_sizes;
  }
  const bool is_the_same_for_all_sizes = std::ranges::all_of(task.operands, &View::is_fixed) &&
                                         (!follows_sizes || CanFollowSizes(task, work));
  if (!is_the_same_for_all_sizes) changes = std::max(changes, Changes::kByCall);
  for (const View& view : task.written()) {
    work.arrays[view.array].follows_sizes = follows_sizes && TypeOf(view) == DataType::kInt64;
    work.arrays[view.array].changes = changes;
    work.arrays[view.array].is_deferred = is_from_constants && changes == Changes::kByCall;
    if (changes == Changes::kNever)
      known_bytes_ += size_t(view.count().sample()) * SizeOf(TypeOf(view));
  }
  task.instruction = instruction;
  work.tasks.push_back(std::move(task));
}

void Builder::Copy(const Value& from, const View& to, Stage stage) {
  for (const Value::Piece& piece : from.pieces) {
    Emit({Copying{}, {PlaceOf(piece, to), piece.view}, to.rank(), 1, stage});
  }
}

View Builder::Copied(const Value& value, const Order& order) {
  const View copy = Allocate(value.shape, order, TypeOf(value));
  Copy(value, copy);
  return copy;
}

View Builder::Rearranged(const View& view, const Order& order) {
  const auto is_same = [](const Sizes& a, const Sizes& b) {
    return std::ranges::equal(a, b, AreKeptEqual);
  };
  for (auto [old, end] = rearrangements_.equal_range(view.array); old != end; ++old) {
    const auto& [source, its_order, copy] = old->second;
    if (its_order == order && is_same(source.dims, view.dims) &&
        is_same(source.strides, view.strides) && AreKeptEqual(source.offset, view.offset))
      return copy;
  }
  const View copy = Copied(view, order);
  // A long list would make this slow.
  if (rearrangements_.count(view.array) < kMaxPieces)
    rearrangements_.insert({view.array, {view, order, copy}});
  return copy;
}

bool Builder::IsInLayout(const View& view) const {
  if (layout == ImageLayout::kAny || view.rank() < 3) return false;
  const size_t innermost = layout == ImageLayout::kChannelsLast ? 1 : view.rank() - 1;
  return view.Moves(innermost) && view.strides[innermost] == 1;
}

View Builder::Converted(const View& view, DataType type) {
  if (TypeOf(view) == type) return view;
  const View converted = Allocate(view.dims, MemoryOrder({&view, 1}), type);
  Copy(view, converted);
  return converted;
}

View Builder::Whole(Value& value) {
  if (value.pieces.size() > 1) value = Copied(value, MemoryOrder({&value.Largest(), 1}));
  return value.pieces[0].view;
}

View Builder::WithContiguous(const View& view, size_t axis) {
  if (view.dims[axis] <= 1 || view.strides[axis] == 1) return view;
  View distinct = view.WithoutRepeats();
  distinct.dims[axis] = view.dims[axis];
  return Rearranged(distinct, OrderEndingIn(view, axis)).Broadcast(view.dims);
}

View Builder::EmitElementwise(Operation operation, std::vector<View> operands, DataType type) {
  Sizes shape;
  for (const View& operand : operands) shape = BroadcastShape(shape, operand.dims);
  for (View& operand : operands) operand = operand.Broadcast(shape);
  // What changes least often is the cheapest to rearrange.
  std::vector<View> by_weight = operands;
  std::ranges::stable_sort(by_weight, std::greater(), [&](const View& view) {
    return std::tuple(IsFromConstants(view) ? Changes::kNever : ChangesOf(view),
                      view.DistinctCount(), IsInLayout(view));
  });
  const Order order = MemoryOrder(by_weight);
  const View out = Allocate(shape, order, type);

  const auto inner =
      std::find_if(order.rbegin(), order.rend(), [&](size_t a) { return shape[a] > 1; });
  const bool uses_vectors = std::holds_alternative<Elementwise>(operation) && inner != order.rend();
  for (size_t i = 0; uses_vectors && i < operands.size(); ++i) {
    const View operand = operands[i];
    const bool is_repeated = IsForEachPair(operand, *inner);
    if (!is_repeated && (operand.strides[*inner] == 0 || operand.strides[*inner] == 1)) continue;
    View distinct = operand.WithoutRepeats();
    if (is_repeated) distinct.dims[*inner] = shape[*inner];
    const View copy = Rearranged(distinct, order).Broadcast(shape);
    std::ranges::replace(operands, operand, copy);
  }
  operands.insert(operands.begin(), out);
  Emit({std::move(operation), std::move(operands), shape.size()});
  return out;
}

View Builder::Apply(const std::string& name, std::vector<View> operands, float alpha, float beta) {
  return EmitElementwise(Elementwise{FindElementwise(name), alpha, beta}, std::move(operands),
                         DataType::kFloat32);
}

size_t Builder::FlagOf(const View& condition) {
  const auto [found, is_new] =
      flags_.try_emplace({condition.array, condition.offset.Pinned()}, work.arrays.size());
  if (is_new) {
    // As a state, it has one place and is never dead.
    const size_t flag = Add({.home = Array::kState, .count = 1, .changes = Changes::kByStep});
    Copy(*condition.Reshaped({}), {flag, 0, {}, {}});
  }
  return found->second;
}

void Builder::FoldAllConstants() {
  folded_tasks_ = 0;
  FoldConstants();
}

bool Builder::TryFolding(const Task& task) {
  if (ChangesOf(task.operands[0]) != Changes::kNever) return false;
  try {
    for (const View& view : task.operands) {
      if (failures_.contains(view.array)) Fail(failures_[view.array]);
    }
    for (const View& view : task.operands) {
      if (work.ArrayOf(view).home == Array::kScratch) MakeConstant(work.arrays[view.array]);
    }
    FollowSizes(task, work);
    RunOnConstants(task, work);
    return true;
  } catch (const std::invalid_argument& error) {
    for (const View& view : task.written()) failures_.try_emplace(view.array, error.what());
    return false;
  }
}

void Builder::FoldConstants() {
  const std::span<Task> tasks = std::span(work.tasks).subspan(folded_tasks_);
  const size_t earlier_failures = failures_.size();
  std::vector<bool> is_folded;
  for (const Task& task : tasks) is_folded.push_back(TryFolding(task));
  // An array that one of its writers failed on goes back to scratch, and needs all of them.
  for (size_t t = 0; t < tasks.size() && failures_.size() > earlier_failures; ++t) {
    for (const View& view : tasks[t].written()) {
      if (!failures_.contains(view.array) || ChangesOf(view) == Changes::kByStep) continue;
      const Array& array = work.ArrayOf(view);
      work.arrays[view.array] = {
          .type = array.type, .count = array.count, .changes = Changes::kByCall};
      is_folded[t] = false;
    }
  }
  std::vector<Task> kept;
  for (size_t t = 0; t < tasks.size(); ++t) {
    if (!is_folded[t]) kept.push_back(std::move(tasks[t]));
  }
  work.tasks.erase(work.tasks.begin() + ptrdiff_t(folded_tasks_), work.tasks.end());
  std::ranges::move(kept, std::back_inserter(work.tasks));
  folded_tasks_ = work.tasks.size();
}

void Builder::Hasten(size_t array) {
  std::set<size_t> wanted = {array};
  for (size_t t = work.tasks.size(); t-- > 0;) {
    const Task& task = work.tasks[t];
    const auto is_wanted = [&](const View& view) { return wanted.contains(view.array); };
    if (std::ranges::none_of(task.written(), is_wanted)) continue;
    for (const View& view : task.operands) {
      view.Pin();
      if (work.ArrayOf(view).is_deferred) wanted.insert(view.array);
    }
  }
  for (const size_t each : wanted) {
    work.arrays[each].count.Pinned();
    work.arrays[each].changes = Changes::kNever;
    work.arrays[each].is_deferred = false;
  }
  folded_tasks_ = 0;
}

bool Builder::TryToKnow(const View& view) {
  if (ChangesOf(view) == Changes::kByCall && work.ArrayOf(view).is_deferred) Hasten(view.array);
  if (ChangesOf(view) == Changes::kNever) FoldConstants();
  if (failures_.contains(view.array)) Fail(failures_[view.array]);
  return ChangesOf(view) == Changes::kNever;
}

const Array& Builder::KnownArray(const Value& value, DataType type) {
  if (TypeOf(value) != type)
    Fail("an operand must be ", ToString(type), ", but is ", ToString(TypeOf(value)));
  const View copy = Copied(value, PlainOrder(value.rank()));
  if (!TryToKnow(copy)) Fail("an operand must be known before the program runs");
  return work.ArrayOf(copy);
}

std::vector<float> Builder::KnownFloats(const Value& value) {
  const Array& array = KnownArray(value, DataType::kFloat32);
  const float* const values = static_cast<const float*>(array.data);
  return {values, values + array.count.Pinned()};
}

Sizes Builder::KnownIntegers(const Value& value) {
  const Array& array = KnownArray(value, DataType::kInt64);
  Sizes values;
  for (int64_t i = 0; i < array.count; ++i) values.push_back(KnownSize(array, i));
  return values;
}

}  // namespace ort_recurrent::program
