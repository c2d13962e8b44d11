// Quantizes an operand of a matmul to int8, with blockwise amax scales and an optional Hadamard
// rotation, bit for bit as ops/int8.py does.
//
// A line is a row of A or a column of B. Each lane of a vector follows one line down a block of the
// summed axis, however the operand is stored. So the rotation, the amax and the scale never cross
// lanes, and four vectors in a row make one vector of words.
#pragma once

#include "pack.h"
#include "quantize_row.h"

namespace sunformer::SUNFORMER_ISA {

// One block of kLanes lines.
struct Quantized {
  Index line;   // the first
  Ints* words;  // a word has four neighbours along the summed axis, the first in its lowest byte
  Index count;  // of words; a multiple of 16, and padded with zeros
  Vec scales;   // NaN for a line that is not finite
  Vec sums;     // of the values as they were given
  Ints totals;  // of the integers
};

class Quantizer {
 public:
  Quantizer(const Int8Operand& x, Arena& arena)
      : x_(x), values_(arena.Take<Vec>(kMaxVectors * kPlane)) {}

  // Calls use(quantized) for the lines from `first` to `end`, in the block that starts at `k`.
  // Lines past `end`, up to `padded`, are zeros.
  template <class Use>
  void Run(Index first, Index end, Index padded, Index k, Use use) {
    const Index depth = Min(kInt8Block, x_.depth - k), width = x_.down ? kPanel : kLanes;
    for (Index line = first; line < padded; line += width) {
      const Index lines = Clamp(end - line, 0, width);
      const Index vectors = CeilDiv(Min(padded - line, width), kLanes);
      for (Index v = 0; v < vectors; ++v) amax_[v] = Ints{}, sums_[v] = Vec{};
      WithType(x_.dtype, [&]<class T>(T) {
        const T* data = static_cast<const T*>(x_.data);
        x_.down ? ReadDown<T>({data + k * x_.lines + line, depth, lines, x_.lines}, vectors)
                : ReadAlong<T>({data + line * x_.depth + k, lines, depth, x_.depth});
      });
      for (Index v = 0; v < vectors; ++v) use(Round(line + v * kLanes, v, depth));
    }
  }

 private:
  static constexpr Index kMaxVectors = kPanel / kLanes;
  static constexpr Index kPlane = kInt8Block + 17;  // so that planes start in different cache sets
  static constexpr Index kRowsAhead = 24;

  template <class T>
  static SUNFORMER_INLINE void Fetch(const T* from, Index elements) {
    SUNFORMER_UNROLL for (Index at = 0; at < elements; at += 64 / sizeof(T)) {
      __builtin_prefetch(from + at, 0, 2);
    }
  }

  // Reads a source whose rows are steps along the summed axis.
  template <class T>
  __attribute__((noinline)) void ReadDown(Rows<const T> from, Index vectors) {
    for (Index k = 0; k < from.count; k += kRotation) {
      Vec* to = values_ + k;
      if (from.size == kPanel && k + kRotation <= from.count) {
        for (Index i = 0; i < kRotation; ++i) {
          Fetch(from[k + i + kRowsAhead], kPanel);
          SUNFORMER_UNROLL for (Index v = 0; v < kMaxVectors; ++v) {
            to[v * kPlane + i] = Load(from[k + i] + v * kLanes);
          }
        }
      } else {
        for (Index i = 0; i < kRotation; ++i) {
          const Index size = k + i < from.count ? from.size : 0;
          for (Index v = 0; v < vectors; ++v) {
            to[v * kPlane + i] = Load(from[k + i] + v * kLanes, size - v * kLanes);
          }
        }
      }
      for (Index v = 0; v < vectors; ++v) RotateAndMeasure(to + v * kPlane, v);
    }
  }

  // Reads a source whose rows are lines.
  template <class T>
  __attribute__((noinline)) void ReadAlong(Rows<const T> from) {
    for (Index k = 0; k < from.size; k += kRotation) {
      const bool whole = from.count == kLanes && k + kRotation <= from.size;
      for (Index at = k; at < k + kRotation; at += kLanes) {
        Vec square[kLanes];
        if (whole) {
          const T* row = from[0] + at;
          SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i, row = Opaque(row + from.stride)) {
            __builtin_prefetch(row + kLanes * from.stride, 0, 2);
            square[i] = Load(row);
          }
        } else {
          for (int i = 0; i < kLanes; ++i) {
            values_[at + i] = Load(from[i] + at, i < from.count ? from.size - at : 0);
          }
          SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) square[i] = values_[at + i];
        }
        Transpose(square);
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) values_[at + i] = square[i];
      }
      RotateAndMeasure(values_ + k, 0);
    }
  }

  // Applies three of a Hadamard transform's six rounds, in registers.
  static SUNFORMER_INLINE void Butterflies(Vec (&x)[8]) {
    SUNFORMER_UNROLL for (int gap = 1; gap < 8; gap *= 2) {
      SUNFORMER_UNROLL for (int i = 0; i < 8; ++i) {
        if (i & gap) continue;
        const Vec sum = x[i] + x[i + gap];
        x[i + gap] = x[i] - x[i + gap];
        x[i] = sum;
      }
    }
  }

  // Rotates kRotation steps that have just been read, and updates the amax and the sum. Magnitudes
  // are compared as integers, which ranks a NaN above everything.
  SUNFORMER_INLINE void RotateAndMeasure(Vec* values, Index v) {
    static_assert(kRotation == 8 * 8);
    Vec x[8], sum = {};
    Ints amax = amax_[v];
    const auto update_amax = [&]() SUNFORMER_LAMBDA {
      SUNFORMER_UNROLL for (const Vec each : x) {
        const Ints size = Ints(each) & 0x7fffffff;
        amax = size > amax ? size : amax;
      }
    };
    for (Vec* eight = values; eight < values + kRotation; eight += 8) {
      SUNFORMER_UNROLL for (int i = 0; i < 8; ++i) x[i] = eight[i];
      if (x_.rotated) {
        Butterflies(x);
        SUNFORMER_UNROLL for (int i = 0; i < 8; ++i) eight[i] = x[i];
      } else {
        update_amax();
        Butterflies(x);  // of which only the sum is used
      }
      sum += x[0];
    }
    for (Vec* spread = values; x_.rotated && spread < values + 8; ++spread) {
      SUNFORMER_UNROLL for (int i = 0; i < 8; ++i) x[i] = spread[8 * i];
      Butterflies(x);
      update_amax();
      SUNFORMER_UNROLL for (int i = 0; i < 8; ++i) spread[8 * i] = x[i];
    }
    amax_[v] = amax, sums_[v] += sum;
  }

  __attribute__((noinline)) Quantized Round(Index line, Index v, Index depth) {
    const Int8Scale scaling(amax_[v]);
    const Vec* values = values_ + v * kPlane;
    Ints* words = reinterpret_cast<Ints*>(values_ + v * kPlane);
    const Index count = RoundUp(depth, kRotation) / 4;
    Ints totals = {};
    for (Index w = 0; w < count; ++w, values += 4) {
      Ints q[4];
      SUNFORMER_UNROLL for (int i = 0; i < 4; ++i) q[i] = RoundToInt(values[i] * scaling.factor);
      const Ints word = ToBytes(q);
      if (kUnsignedB) totals = AddBytes(totals, word);
      Write<float>(words + w, word);
    }
    return {line, words, count, scaling.scale, sums_[v], totals};
  }

  const Int8Operand x_;
  Vec* const values_;  // a plane of kInt8Block steps for each vector of lines
  Ints amax_[kMaxVectors];
  Vec sums_[kMaxVectors];
};

}  // namespace sunformer::SUNFORMER_ISA
