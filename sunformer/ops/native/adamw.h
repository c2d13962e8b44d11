// Fused AdamW, with clipping and skipping, in one pass over the gradient, the moments and the
// weights.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

inline void AdamStep(const AdamW& settings, const AdamLeaf& leaf, Index first, Index end) {
  const AdamW p = settings;  // a copy, which no store can alias
  if (p.skip) {
    std::memset(leaf.update + first, 0, (end - first) * sizeof(float));
    return;
  }
  const float weight_decay = p.weight_decay * leaf.decay_factor;
  EachVector(first, end, [&](Index at, Index n) SUNFORMER_LAMBDA {
    const Vec g = Load(leaf.gradient + at, n) * p.grad_scale;
    const Vec mu = Fma(Splat(p.b1), Load(leaf.mu + at, n), g * p.rest1);
    const Vec nu = Fma(Splat(p.b2), Load(leaf.nu + at, n), g * g * p.rest2);
    Vec root = nu * p.correction2;
    SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(root[i]);
    const Vec decay = weight_decay ? Load(leaf.weights + at, n) * weight_decay : Vec{};
    Store(leaf.mu + at, mu, n);
    Store(leaf.nu + at, nu, n);
    Store(leaf.update + at, (mu * p.correction1 / (root + p.epsilon) + decay) * -p.rate, n);
  });
}

}  // namespace sunformer::SUNFORMER_ISA
