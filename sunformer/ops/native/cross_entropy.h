// Fused softmax cross-entropy: the loss of a row of logits and its gradient, while the row is in
// cache.
#pragma once

#include "vector_math.h"

namespace sunformer::SUNFORMER_ISA {

// Computes the rows from `first` to `end`. `powers` is scratch for one row. A target out of range
// gives NaN, unless its weight is 0.
inline void SoftmaxLoss(const CrossEntropy& p, Index first, Index end, float* powers) {
  for (Index row = first; row < end; ++row) {
    const float *logits = p.logits + row * p.classes, weight = p.weights[row];
    Vec peaks = Splat(-kInfinity), totals = {};
    EachVector(0, p.classes, [&](Index at, Index n) SUNFORMER_LAMBDA {
      peaks = Maximum(peaks, MaskLanes(n, Load(logits + at, n), -kInfinity));
    });
    float peak = peaks[0];
    for (int i = 1; i < kLanes; ++i) peak = peaks[i] > peak ? peaks[i] : peak;
    EachVector(0, p.classes, [&](Index at, Index n) SUNFORMER_LAMBDA {
      const Vec power = MaskLanes(n, Exp2((Load(logits + at, n) - peak) * kLog2E));
      totals += power;
      Store(powers + at, power, n);
    });

    const Index target = p.targets[row];
    const bool known = 0 <= target && target < p.classes;
    const float total = Sum(totals);
    p.losses[row] = known ? __builtin_logf(total) - (logits[target] - peak) : __builtin_nanf("");
    if (!p.d_logits) continue;
    if (known) powers[target] = p.without_target ? 0 : powers[target] - total;
    WithType(p.dtype, [&]<class T>(T) {
      T* to = static_cast<T*>(p.d_logits) + row * p.classes;
      const float factor = weight / total;
      EachVector(0, p.classes, [&](Index at, Index n) SUNFORMER_LAMBDA {
        Store(to + at, Load(powers + at, n) * factor, n);
      });
    });
  }
}

}  // namespace sunformer::SUNFORMER_ISA
