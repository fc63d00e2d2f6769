#include "program/lent_caches.h"

#include <algorithm>

#include "program/builder.h"

namespace ort_recurrent::program {
namespace {

bool AreSame(const Value& a, const Value& b) {
  return std::ranges::equal(a.pieces, b.pieces, [](const Value::Piece& x, const Value::Piece& y) {
    return x.start == y.start && IsSamePlace(x.view, y.view);
  });
}

View InNewArray(Builder& builder, View view) {
  view.array = builder.Add(builder.work.ArrayOf(view));
  return view;
}

bool IsReadButToOverwrite(const Work& work, size_t array) {
  return std::ranges::any_of(work.tasks, [&](const Task& task) {
    const Scattering* const scattering = task.As<Scattering>();
    const std::span<const View> read = task.read().subspan(scattering && scattering->loan ? 1 : 0);
    return std::ranges::count(read, array, &View::array) > 0;
  });
}

}  // namespace

void LentCaches::Expect(std::span<const LentPort> ports) {
  for (const LentPort& port : ports) caches_.push_back({port});
}

View LentCaches::Open(Work& work, size_t place, const View& dense) {
  const auto cache =
      std::ranges::find(caches_, place, [](const Cache& each) { return each.port.place; });
  if (cache == caches_.end()) return dense;
  static_assert(Loan::kPaddingBytes >= kernels::kMaxVectorBytes);
  work.arrays[dense.array].is_lent = true;
  if (!cache->has_room()) return *(cache->whole = dense);
  Sizes shape = dense.dims;
  shape[cache->axis()] = cache->port.capacity;
  Pinned(shape);
  cache->whole = View::Dense(dense.array, shape, PlainOrder(shape.size()));
  cache->reach = cache->whole->dims[cache->axis()] = dense.dims[cache->axis()];
  return *cache->whole;
}

LentCaches::Cache* LentCaches::CacheOf(const View& view) {
  const auto found = std::ranges::find_if(
      caches_, [&](const Cache& each) { return each.whole && each.whole->array == view.array; });
  return found == caches_.end() ? nullptr : &*found;
}

bool LentCaches::Cache::TryToClaim(const View& across) {
  const int64_t entry = whole->strides[axis()].Pinned(), line = entry * port.capacity;
  const int64_t cells = whole->WithoutAxis(axis()).count().Pinned();
  if (across.count() > cells) return false;
  std::vector<int64_t> offsets = {across.offset.Pinned()};
  for (size_t a = 0; a < across.rank(); ++a) {
    const size_t added = offsets.size() * size_t(across.dims[a].Pinned() - 1),
                 step = offsets.size();
    for (size_t i = 0; i < added; ++i)
      offsets.push_back(offsets[offsets.size() - step] + across.strides[a].Pinned());
  }
  std::vector<bool> claimed = is_claimed;
  claimed.resize(size_t(cells));
  for (const int64_t offset : offsets) {
    const int64_t cell = offset / line * entry + offset % line;
    if (offset < 0 || offset % line >= entry || cell >= cells || claimed[size_t(cell)])
      return false;
    claimed[size_t(cell)] = true;
  }
  is_claimed = std::move(claimed);
  return true;
}

std::optional<View> LentCaches::TryAppend(Builder& builder, std::span<const Value> values,
                                          size_t axis) {
  const View& cached = values[0].pieces[0].view;
  Cache* const cache = CacheOf(cached);
  if (!cache || !cache->has_room() || values[0].pieces.size() > 1 || cached.count() == 0)
    return std::nullopt;
  const Size entry = cache->whole->strides[cache->axis()];
  if (cached.strides[axis] != entry) return std::nullopt;
  const std::span<const Value> added = values.subspan(1);
  for (const Append& earlier : cache->appends) {
    if (earlier.cached.rank() != cached.rank()) continue;
    const Size cut = earlier.cached.dims[axis] - cached.dims[axis];
    if (cut < 0 || earlier.joined.dims[axis] == earlier.cached.dims[axis]) continue;
    if (IsSamePlace(earlier.cached.Narrowed(axis, cut, cached.dims[axis]), cached) &&
        std::ranges::equal(earlier.added, added, AreSame)) {
      return earlier.joined.Narrowed(axis, cut, earlier.joined.dims[axis] - cut);
    }
  }

  // If it ends where the cache does, then this is its place in the cache's first entry.
  const Size first = cache->whole->dims[cache->axis()] - cached.dims[axis];
  View across = cached.WithoutAxis(axis);
  across.offset -= first * entry;
  if (first < 0 || !cache->TryToClaim(across)) return std::nullopt;

  View joined = InNewArray(builder, cached);
  for (const Value& value : added) {
    const Size start = joined.dims[axis];
    joined.dims[axis] += value.shape[axis];
    builder.Copy(value, joined.Narrowed(axis, start, value.shape[axis]));
  }
  cache->reach = Greater(cache->reach, first + joined.dims[axis]);
  cache->changed.push_back(joined.array);
  cache->appends.push_back({cached, joined, {added.begin(), added.end()}});
  return joined;
}

std::optional<LentCaches::Overwritten> LentCaches::TryOverwrite(Builder& builder, const View& run) {
  Cache* const cache = CacheOf(run);
  if (!cache || cache->has_room()) return std::nullopt;
  const Size start = run.offset, end = start + run.count();
  for (const auto& [other_start, other_end] : cache->overwritten) {
    if (start < other_end && other_start < end) return std::nullopt;
  }
  cache->overwritten.emplace_back(start, end);
  cache->changed.push_back(InNewArray(builder, run).array);
  return Overwritten{cache->changed.back(), size_t(cache - caches_.data())};
}

bool LentCaches::Close(size_t output, const Value& value) {
  const auto cache =
      std::ranges::find(caches_, output, [](const Cache& each) { return each.port.output; });
  if (cache != caches_.end()) cache->next = value;
  return cache != caches_.end();
}

std::optional<Size> LentCaches::Cache::Dropped() const {
  if (!whole || !next || next->rank() != whole->rank()) return std::nullopt;
  View in_place = *whole;
  Size dropped = 0;
  if (has_room()) {
    in_place.dims[axis()] = next->shape[axis()];
    const Value::Piece& piece = next->pieces[0];
    dropped = (piece.view.offset - PlaceOf(piece, in_place).offset) / whole->strides[axis()];
    in_place.offset = dropped * whole->strides[axis()];
  }
  if (in_place.dims != next->shape || dropped < 0) return std::nullopt;
  if (has_room() && dropped + next->shape[axis()] > reach) return std::nullopt;
  for (const Value::Piece& piece : next->pieces) {
    const bool is_as_it_came = piece.view.array == whole->array && overwritten.empty();
    if (!is_as_it_came && std::ranges::count(changed, piece.view.array) == 0) return std::nullopt;
    in_place.array = piece.view.array;
    if (!IsSamePlace(piece.view, PlaceOf(piece, in_place))) return std::nullopt;
  }
  return dropped;
}

std::vector<Sizes> LentCaches::Changes(const Work& work) const {
  // Whatever is written to a port is computed in every step, also for a branch that is not taken.
  const auto is_guarded = [](const Task& task) { return !task.guards.empty(); };
  const bool has_branches = !caches_.empty() && std::ranges::any_of(work.tasks, is_guarded);
  std::vector<Sizes> changes;
  for (const Cache& cache : caches_) {
    Sizes& change = changes.emplace_back();
    const std::optional<Size> dropped = cache.Dropped();
    if (!dropped || has_branches) continue;
    if (!cache.overwritten.empty() && IsReadButToOverwrite(work, cache.whole->array)) continue;
    change = {*dropped, cache.has_room() ? cache.next->shape[cache.axis()] : 0, cache.reach};
  }
  return changes;
}

}  // namespace ort_recurrent::program
