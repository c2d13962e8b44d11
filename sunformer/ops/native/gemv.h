// The float GEMV: a matmul of only a few rows, as in decoding.
//
// Each weight is used a few times at most, so reading B is all of the cost. B is therefore not
// packed: a task streams its columns in place, and prefetches the next rows.
#pragma once

#include "pack.h"

namespace sunformer::SUNFORMER_ISA {

template <class T>
class GemvTask {
 public:
  GemvTask(const Matmul& p, Arena& arena)
      : p_(p),
        a_stride_(RoundUp(p.K, kPanel)),
        c_stride_(p.column_tile + kLanes),
        a_(arena.Take(RoundUp(p.M, kSide) * a_stride_)),
        c_(arena.Take(RoundUp(p.M, kSide) * c_stride_)) {}

  void Run(Index, Index first) {
    const Index columns = Min(p_.column_tile, p_.N - first);
    Zero(a_, RoundUp(p_.M, kSide) * a_stride_);
    for (Index m = 0; m < p_.M; ++m) {
      const T* row = static_cast<const T*>(p_.a) + m * p_.K;
      EachVector(0, p_.K, [&](Index at, Index count) SUNFORMER_LAMBDA {
        Store(a_ + m * a_stride_ + at, Load(row + at, count));
      });
    }
    p_.b_transposed ? TakeDots(first, columns) : AddRows(first, columns);

    WithType(p_.out_dtype, [&]<class Out>(Out) {
      for (Index m = 0; m < p_.M; ++m) {
        const Index start = m * p_.N + first;
        EachVector(0, columns, [&](Index at, Index count) SUNFORMER_LAMBDA {
          Vec sum = Load(c_ + m * c_stride_ + at, count);
          if (p_.bias) sum += Load(p_.bias + first + at, count);
          if (p_.addend) sum += Load(p_.addend + start + at, count);
          Store(static_cast<Out*>(p_.out) + start + at, sum, count);
        });
      }
    });
  }

 private:
  static constexpr Index kDeep = 8, kSide = 4;
  static_assert(kSide * kSide == kStrip);

  // Returns a row of B, or its last row past the end. Those products meet zeros of A, or are left
  // unread.
  const T* RowOfB(Index row, Index height, Index width) const {
    return static_cast<const T*>(p_.b) + Min(row, height - 1) * width;
  }

  // Multiplies by a B of (K, N), adding kDeep of its rows at a time to every row of the result.
  void AddRows(Index first, Index columns) {
    const Index M = p_.M, a_stride = a_stride_, c_stride = c_stride_;
    Zero(c_, M * c_stride);
    for (Index k = 0; k < p_.K; k += kDeep) {
      const T* b[kDeep];
      for (Index i = 0; i < kDeep; ++i) b[i] = RowOfB(k + i, p_.K, p_.N) + first;
      const Index ahead = k + 2 * kDeep <= p_.K ? kDeep * p_.N : 0;
      EachVector(0, columns, [&](Index at, Index count) SUNFORMER_LAMBDA {
        Vec weights[kDeep];
        SUNFORMER_UNROLL for (Index i = 0; i < kDeep; ++i) {
          weights[i] = Load(b[i] + at, count);
          __builtin_prefetch(b[i] + at + ahead, 0, 2);
        }
        const float* a = a_ + k;
        float* c = c_ + at;
        for (Index m = 0; m < M; ++m, a += a_stride, c += c_stride) {
          Vec sum = Load(c);
          SUNFORMER_UNROLL for (Index i = 0; i < kDeep; ++i) {
            sum = Fma(SplatWord(a + i), weights[i], sum);
          }
          Store(c, sum);
        }
      });
    }
  }

  // Multiplies by a B of (N, K), a square of dot products at a time, which one transpose then sums.
  void TakeDots(Index first, Index columns) {
    for (Index n = 0; n < columns; n += kSide) {
      const T* b[kSide];
      for (Index j = 0; j < kSide; ++j) b[j] = RowOfB(first + n + j, p_.N, p_.K);
      const Index ahead = first + n + 2 * kSide <= p_.N ? kSide * p_.K : 0;
      for (Index m = 0; m < p_.M; m += kSide) {
        Vec dots[kStrip] = {};
        const float* a = a_ + m * a_stride_;
        EachVector(0, p_.K, [&](Index at, Index count) SUNFORMER_LAMBDA {
          SUNFORMER_UNROLL for (Index j = 0; j < kSide; ++j) {
            const Vec weights = Load(b[j] + at, count);
            __builtin_prefetch(b[j] + at + ahead, 0, 2);
            SUNFORMER_UNROLL for (Index i = 0; i < kSide; ++i) {
              Vec& dot = dots[i * kSide + j];
              dot = Fma(Load(a + i * a_stride_ + at), weights, dot);
            }
          }
        });
        float sums[kStrip];
        SumRows(dots, sums);
        for (Index i = 0; i < kSide; ++i) {
          std::memcpy(c_ + (m + i) * c_stride_ + n, sums + i * kSide, kSide * sizeof(float));
        }
      }
    }
  }

  const Matmul& p_;
  const Index a_stride_, c_stride_;
  float *const a_, *const c_;
};

}  // namespace sunformer::SUNFORMER_ISA
