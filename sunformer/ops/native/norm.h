// LayerNorm and RMSNorm, fused with the residual sum. A row stays in the first-level cache through
// all of its passes, so the backward pass recomputes the mean and the variance, and nothing is
// saved but the sum.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

struct Moments {
  float mean, rstd;

  SUNFORMER_INLINE Vec Standardize(const float* x, Index count) const {
    return (Load(x, count) - mean) * rstd;
  }
};

inline Moments ComputeMoments(const Norm& p, const float* x) {
  Vec total = {}, squares = {};
  if (p.centred) {
    EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA { total += Load(x + at, n); });
  }
  const float mean = Sum(total) / p.width;
  EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
    const Vec deviation = MaskLanes(n, Load(x + at, n) - mean);
    squares += deviation * deviation;
  });
  return {mean, 1 / __builtin_sqrtf(Sum(squares) / p.width + p.epsilon)};
}

template <class Out>
void NormalizeAs(const Norm p, Index first, Index end) {
  Out* const out = static_cast<Out*>(p.out);
  for (Index row = first * p.width; row < end * p.width; row += p.width) {
    const float* x = p.x + row;
    if (p.y) {
      WithType(p.y_dtype, [&]<class T>(T) {
        const T* y = static_cast<const T*>(p.y) + row;
        EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
          Store(p.sum + row + at, Load(x + at, n) + Load(y + at, n), n);
        });
      });
      x = p.sum + row;
    }
    const Moments moments = ComputeMoments(p, x);
    EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec bias = p.bias ? Load(p.bias + at, n) : Vec{};
      Store(out + row + at, Fma(moments.Standardize(x + at, n), Load(p.gain + at, n), bias), n);
    });
  }
}

// With z standardised and h = d_out * gain: dx = (h - mean(h) - z mean(h z)) * rstd + d_sum.
template <class Out>
void NormalizeBackwardAs(const Norm p, Index first, Index end, float* sums) {
  float *d_gain = sums, *d_bias = sums + p.width;
  for (Index row = first * p.width; row < end * p.width; row += p.width) {
    const float* x = p.x + row;
    const Out* d_out = static_cast<const Out*>(p.d_out) + row;
    const Moments moments = ComputeMoments(p, x);
    Vec total = {}, aligned = {};
    EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec z = MaskLanes(n, moments.Standardize(x + at, n)), g = Load(d_out + at, n);
      const Vec h = g * Load(p.gain + at, n);
      total += h;
      aligned += h * z;
      Store(d_gain + at, Fma(g, z, Load(d_gain + at, n)), n);
      Store(d_bias + at, g + Load(d_bias + at, n), n);
    });
    const float mean = p.centred ? Sum(total) / p.width : 0, slope = Sum(aligned) / p.width;
    EachVector(0, p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec h = Load(d_out + at, n) * Load(p.gain + at, n);
      const Vec dx = (h - mean - moments.Standardize(x + at, n) * slope) * moments.rstd;
      Store(p.dx + row + at, p.d_sum ? dx + Load(p.d_sum + row + at, n) : dx, n);
    });
    if (!p.dy) continue;
    WithType(p.y_dtype, [&]<class T>(T) {
      EachVector(row, row + p.width, [&](Index at, Index n) SUNFORMER_LAMBDA {
        Store(static_cast<T*>(p.dy) + at, Load(p.dx + at, n), n);
      });
    });
  }
}

inline void Normalize(const Norm& p, Index first, Index end) {
  WithType(p.out_dtype, [&]<class Out>(Out) { NormalizeAs<Out>(p, first, end); });
}

inline void NormalizeBackward(const Norm& p, Index first, Index end, float* sums) {
  WithType(p.out_dtype, [&]<class Out>(Out) { NormalizeBackwardAs<Out>(p, first, end, sums); });
}

}  // namespace sunformer::SUNFORMER_ISA
