// Grouped GEMM, for the experts of an MoE layer: splits a matmul into one for each group of
// consecutive rows of A, as A is stored.
//
// Where those are rows of the result, each group has its own B and bias. Where A is transposed they
// are the depth, and each group has its own result and sums. Arrays that each group has of its own
// lie one after another. A call without groups has one, with all the rows.
#pragma once

#include <cstring>

#include "buffers.h"

namespace sunformer {

class Groups {
 public:
  struct Span {
    Index group, first, size;
  };

  explicit Groups(Buffers& buffers) {
    if (buffers.SkipAbsent("groups")) return;
    count_ = buffers.Dimension("groups", 0);
    sizes_ = buffers.Take<std::int32_t>("groups", ffi::S32, {count_});
  }

  explicit operator bool() const { return sizes_; }
  Index count() const { return count_; }
  bool IsEmpty(Index group) const { return sizes_ && !sizes_[group]; }

  std::vector<Span> Spans(Index rows) const {
    std::vector<Span> spans;
    for (Index group = 0, first = 0; group < count_; first += spans[group++].size) {
      const Index size = sizes_ ? sizes_[group] : rows;
      Require(0 <= size && first + size <= rows, "groups", "must be counts of the rows");
      spans.push_back({group, first, size});
    }
    return spans;
  }

 private:
  const std::int32_t* sizes_ = nullptr;
  Index count_ = 1;
};

// In int8, each group's B starts a rotation and a block of its own. These return the `unit` at
// which a group starts after so much depth, and how many units all the groups need.
inline Index PackedStart(Index group, Index depth, Index unit) { return depth / unit + group; }
inline Index PackedCapacity(Index groups, Index depth, Index unit) {
  return CeilDiv(depth, unit) + groups - 1;
}

template <class Void>
Void* Advance(Void* data, Index elements, DType dtype) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  return static_cast<Byte*>(data) + elements * (dtype == DType::kFloat32 ? 4 : 2);
}

template <class Words, class Scales>
void SkipPacked(Words*& words, Scales*& scales, Index lines, Index group, Index depth) {
  const Index padded = CeilDiv(lines, kPanel) * kPanel;
  words = Advance(words, PackedStart(group, depth, kRotation) * padded * kRotation / 4,
                  DType::kFloat32);
  scales += PackedStart(group, depth, kInt8Block) * padded;
}

inline void Clear(void* data, Index elements, DType dtype) {
  if (data) std::memset(data, 0, elements * (dtype == DType::kFloat32 ? 4 : 2));
}

// Returns the matmuls of the groups that have rows, and writes zeros to the rest of the results.
inline std::vector<Matmul> Split(const Matmul& whole, const Groups& groups) {
  std::vector<Matmul> parts;
  const Index M = whole.M, N = whole.N, K = whole.K;
  Index end = 0;
  for (const auto [group, first, size] : groups.Spans(whole.a_transposed ? K : M)) {
    Matmul p = whole;
    (p.a_transposed ? p.K : p.M) = size;
    p.a = Advance(p.a, first * (p.a_transposed ? M : K), p.dtype);
    p.out = Advance(p.out, (p.a_transposed ? group * M : first) * N, p.out_dtype);
    if (p.bias) p.bias += group * N;
    if (p.b_sums) p.b_sums += group * N;

    const Index depth = p.a_transposed ? first : group * K;
    if (p.b_scales) {
      SkipPacked(p.b, p.b_scales, N, group, depth);
    } else {
      p.b = Advance(p.b, depth * N, p.dtype);
    }

    if (size) {
      parts.push_back(p);
    } else if (p.a_transposed) {
      Clear(p.out, M * N, p.out_dtype);
      Clear(p.b_sums, N, DType::kFloat32);
    }
    end = first + size;
  }
  if (!whole.a_transposed) {
    Clear(Advance(whole.out, end * N, whole.out_dtype), (M - end) * N, whole.out_dtype);
  }
  return parts;
}

// Splits the packing of B likewise. `whole` is one group's if `stacked`, and otherwise has all the
// depth.
inline std::vector<Int8Pack> Split(const Int8Pack& whole, const Groups& groups, bool stacked) {
  std::vector<Groups::Span> spans;
  for (Index group = 0; stacked && group < groups.count(); ++group) {
    spans.push_back({group, group * whole.b.depth, groups.IsEmpty(group) ? 0 : whole.b.depth});
  }
  std::vector<Int8Pack> parts;
  for (const auto [group, first, size] : stacked ? spans : groups.Spans(whole.b.depth)) {
    Int8Pack p = whole;
    void* words = p.words;
    SkipPacked(words, p.scales, p.b.lines, group, first);
    p.words = static_cast<std::int32_t*>(words);
    p.b.data = Advance(p.b.data, first * p.b.lines, p.b.dtype);
    p.b.depth = size;
    if (p.sums) p.sums += group * p.b.lines;
    if (size) {
      parts.push_back(p);
    } else {
      Clear(p.sums, p.b.lines, DType::kFloat32);
    }
  }
  return parts;
}

}  // namespace sunformer
