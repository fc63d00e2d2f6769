// LinearAttention, on operands as ONNX has them: each token's heads lie side by side.
#include <cmath>

#include "program/instructions/lowering.h"

namespace ort_recurrent::program {
namespace {

enum : size_t { kQuery, kKey, kValue, kPast, kDecay, kRate };
enum : size_t { kQueryHeads, kStateHeads };

class Heads {
 public:
  explicit Heads(Lowering& l)
      : l_(l),
        builder_(l.builder),
        query_heads_(l.IntegerWithin(kQueryHeads, 1, kMaxExtent)),
        heads_(l.IntegerWithin(kStateHeads, 1, kMaxExtent)) {
    if (!l.Has(kKey) || !l.Has(kValue)) Fail("it must have a key and a value");
    const Sizes& query = l.FloatOperand(kQuery).shape;
    if (query.size() != 3) Fail("its query must have rank 3, but has shape ", ToString(query));
    batch_ = query[0];
    tokens_ = query[1];
    depth_ = HeadSize(kQuery, "query", query_heads_);
    width_ = HeadSize(kValue, "value", heads_);
    key_heads_ = HeadSize(kKey, "key", depth_).Pinned();
    if (heads_ % key_heads_ || std::max(heads_, query_heads_) % std::min(heads_, query_heads_)) {
      Fail(query_heads_, " heads of queries and ", key_heads_, " of keys do not fit ", heads_,
           " of values");
    }
  }

  void Lower() {
    const int64_t queries = std::max<int64_t>(query_heads_ / heads_, 1);
    const View past = Past();
    const View output =
        builder_.Allocate({batch_, tokens_, heads_, queries, width_}, PlainOrder(5));
    const View present = builder_.Allocate(past.dims, PlainOrder(4));
    const Sizes by_query = {batch_, heads_, tokens_, queries, depth_};
    const View query = *ByHead(kQuery, query_heads_ / queries, queries * depth_).Reshaped(by_query);
    const float scale = l_.instruction.alpha;
    const Attending attending{l_.Has(kDecay), l_.Has(kRate),
                              scale != 0 ? scale : 1 / std::sqrt(float(depth_.Pinned()))};
    Task task{attending,
              {output.Permuted({0, 2, 1, 3, 4}), present, past, query,
               ByHead(kKey, key_heads_, depth_), ByHead(kValue, heads_, width_), Decay(), Rate()},
              2,
              2};
    if (tokens_ != 0) builder_.Emit(std::move(task));
    l_.Define(*output.Reshaped({batch_, tokens_, CheckedCount(heads_ * queries, width_)}));
    l_.Define(tokens_ != 0 ? present : past);
  }

 private:
  Size ColumnsOf(size_t operand, const char* name) const {
    const Sizes& shape = l_.FloatOperand(operand).shape;
    if (shape.size() != 3 || shape[0] != batch_ || shape[1] != tokens_) {
      Fail("its ", name, " must have shape [", batch_, ", ", tokens_, ", any], but has ",
           ToString(shape));
    }
    return shape[2];
  }

  Size HeadSize(size_t operand, const char* name, const Size& parts) const {
    const Size columns = ColumnsOf(operand, name);
    if (columns == 0 || columns % parts != 0)
      Fail("the ", columns, " columns of its ", name, " are no positive multiple of ", parts);
    return columns / parts;
  }

  // Returns [batch, state heads, tokens, size], with each of the given heads repeated in turn.
  View ByHead(const View& packed, int64_t given, const Size& size) const {
    const View rows = builder_.WithContiguous(packed, 2);
    View view = *rows.Reshaped({batch_, tokens_, given, size});
    if (given != 1 && given != heads_)
      view = builder_.Copied(view.WithAxis(3, heads_ / given), PlainOrder(5));
    if (given != 1) view = *view.Reshaped({batch_, tokens_, heads_, size});
    return view.Broadcast({batch_, tokens_, heads_, size}).Permuted({0, 2, 1, 3});
  }
  View ByHead(size_t operand, int64_t given, const Size& size) const {
    return ByHead(l_.WholeFloats(operand), given, size);
  }

  View Past() const {
    const Sizes shape = {batch_, heads_, depth_, width_};
    const View past = l_.Has(kPast) ? l_.WholeFloats(kPast) : builder_.Scalar(0).Broadcast(shape);
    if (past.dims != shape)
      Fail("its state must have shape ", ToString(shape), ", but has ", ToString(past.dims));
    return builder_.WithContiguous(past, 3);
  }

  // The factors, for each row of the state.
  View Decay() const {
    const Sizes shape = {batch_, heads_, tokens_, depth_};
    if (!l_.Has(kDecay)) return builder_.Scalar(1).Broadcast(shape);
    const Size size = HeadSize(kDecay, "decay", heads_);
    if (size != 1 && size != depth_)
      Fail("its decay must have 1 or ", depth_, " columns for each head, but has ", size);
    return ByHead(builder_.Apply("Exp", {l_.WholeFloats(kDecay)}), heads_, size).Broadcast(shape);
  }

  View Rate() const {
    if (!l_.Has(kRate)) return builder_.Scalar(1).Broadcast({batch_, heads_, tokens_, 1});
    const Size columns = ColumnsOf(kRate, "beta");
    if (columns != 1 && columns != heads_)
      Fail("its beta must have 1 or ", heads_, " columns, but has ", columns);
    return ByHead(kRate, columns.Pinned(), 1);
  }

  Lowering& l_;
  Builder& builder_;
  const int64_t query_heads_, heads_;
  int64_t key_heads_;
  Size batch_, tokens_, depth_, width_;  // the last two are the state's rows and columns
};

void LowerLinearAttention(Lowering& l) { Heads(l).Lower(); }

constexpr Opcode kOpcode = {"LinearAttention", 3, 6, LowerLinearAttention, true, HasResults<2>};

}  // namespace

std::optional<Opcode> LinearAttentionOpcode(const std::string& name) {
  return FindIn({&kOpcode, 1}, name);
}

}  // namespace ort_recurrent::program
