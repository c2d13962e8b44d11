// Packing: copies between the caller's arrays and the layouts that the microkernel reads.
//
// One head's rows lie H * E elements apart, often a power of two, so they would compete for a few
// cache sets. Packing makes them contiguous, upcasts them, and pads them with zeros, after which
// no inner loop has an edge case.
#pragma once

#include "microkernel.h"

namespace sunformer::SUNFORMER_ISA {

// Hands out pieces of a thread's scratch memory. With a null base it only adds up their sizes.
class Arena {
 public:
  explicit Arena(float* base) : base_(base) {}

  template <class T = float>
  T* Take(Index count) {
    float* piece = base_ ? base_ + used_ : nullptr;
    used_ += RoundUp(count * sizeof(T), 64) / sizeof(float);
    return reinterpret_cast<T*>(piece);
  }
  Index used() const { return used_; }

 private:
  float* base_;
  Index used_ = 0;
};

inline void Zero(float* to, Index count) { std::memset(to, 0, count * sizeof(float)); }

// The packed forms of rows of E elements of type T.
template <class T>
struct Packing {
  using F = Format<T>;
  static constexpr Index kPerWord = F::kPerWord;

  const Index depth;  // words in a row, when the sum runs along it
  const Index along;  // that, padded to whole vectors
  const Index width;  // elements in a row, padded to whole vectors

  explicit Packing(Index E)
      : depth(CeilDiv(E, kPerWord)), along(RoundUp(depth, kLanes)), width(RoundUp(E, kLanes)) {}

  // Packs as (rows, along): the left operand of a sum over E.
  void Left(Rows<const T> from, Index rows, float* to) const {
    for (Index row = 0; row < from.count; ++row) {
      for (Index w = 0; w < along; w += kLanes) Store(to + row * along + w, Words(from, row, w));
    }
    Zero(to + from.count * along, (rows - from.count) * along);
  }

  // Packs as (along, kPanel): the right operand of a sum over E.
  void Transposed(Rows<const T> from, float* to) const {
    for (Index row = 0; row < kPanel; row += kLanes) {
      for (Index w = 0; w < along; w += kLanes) {
        Vec block[kLanes];
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
          block[i] = row + i < from.count ? Words(from, row + i, w) : Vec{};
        }
        Transpose(block);
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
          Store(to + (w + i) * kPanel + row, block[i]);
        }
      }
    }
  }

  // Packs as (kPanel / kPerWord, width): the right operand of a sum over rows.
  void Right(Rows<const T> from, float* to) const {
    for (Index row = 0; row < kPanel; row += kPerWord, to += width) {
      for (Index e = 0; e < width; e += kLanes) {
        Vec rows[kPerWord];
        for (Index i = 0; i < kPerWord; ++i) {
          rows[i] = row + i < from.count ? Load(from[row + i] + e, from.size - e) : Vec{};
        }
        Store(to + e, F::Across(rows));
      }
    }
  }

  // Writes float32 sums shaped (rows, width) back, each row times factor(row).
  template <class Out, class Factor>
  void Unpack(const float* from, Rows<Out> to, Factor factor) const {
    for (Index row = 0; row < to.count; ++row) {
      const float times = factor(row);
      for (Index e = 0; e < width; e += kLanes) {
        Store(to[row] + e, Load(from + row * width + e) * times, to.size - e);
      }
    }
  }

 private:
  static SUNFORMER_INLINE Vec Words(Rows<const T> from, Index row, Index word) {
    return F::LoadAlong(from[row] + word * kPerWord, from.size - word * kPerWord);
  }
};

}  // namespace sunformer::SUNFORMER_ISA
