// Activations (GELU, SiLU, ReLU, squared ReLU) and their gradients, with an optional gate as in
// SwiGLU and GeGLU. Each is x times a CDF, which rises from 0 to 1, or for the last without bound.
#pragma once

#include "vector_math.h"

namespace sunformer::SUNFORMER_ISA {

struct Cdf {
  Vec value, derivative;
};

SUNFORMER_INLINE Vec Abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

template <class Out>
SUNFORMER_INLINE Cdf Sigmoid(Vec x) {
  const Vec decay = Exp2<Out>(Abs(x) * -kLog2E), upper = Reciprocal<Out>(1.0f + decay);
  return {x < 0.0f ? decay * upper : upper, decay * upper * upper};
}

// Returns the normal CDF and its density, by formula 26.2.17 of Abramowitz and Stegun, to within
// 1e-7.
template <class Out>
SUNFORMER_INLINE Cdf NormalCdf(Vec x) {
  const Vec density = Exp2<Out>(x * x * (-0.5f * kLog2E)) * 0.398942280f;
  const Vec t = Reciprocal<Out>(1.0f + 0.2316419f * Abs(x));
  const Vec series =
      Polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  const Vec tail = density * t * series;
  return {x < 0.0f ? tail : 1.0f - tail, density};
}

template <Function kFunction, class Out>
SUNFORMER_INLINE Cdf CdfOf(Vec x) {
  if (kFunction == Function::kGelu) return NormalCdf<Out>(x);
  if (kFunction == Function::kSilu) return Sigmoid<Out>(x);
  if (kFunction == Function::kRelu) return {x > 0.0f ? Splat(1) : Vec{}, Vec{}};
  if (kFunction == Function::kRelu2) return {x, Splat(1)};  // of an x that is not negative
  constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;  // tanh u = 2 σ(2u) - 1
  const Cdf cdf = Sigmoid<Out>(x * (kLinear + kCubic * x * x));
  return {cdf.value, cdf.derivative * (kLinear + 3 * kCubic * x * x)};
}

template <class T, class Out, Function kFunction>
void ActivateAs(const Activation& p, Index first, Index end) {
  const T *xs = static_cast<const T*>(p.x), *gate = static_cast<const T*>(p.gate);
  const Out* d_out = static_cast<const Out*>(p.d_out);
  Out *out = static_cast<Out*>(p.out), *d_gate = static_cast<Out*>(p.d_gate);
  EachVector(first, end, [&](Index at, Index n) SUNFORMER_LAMBDA {
    const Vec given = Load(xs + at, n), gate_value = gate ? Load(gate + at, n) : Splat(1);
    constexpr bool kRectifies = kFunction == Function::kRelu || kFunction == Function::kRelu2;
    const Vec x = kRectifies ? Maximum(Vec{}, given) : given;  // -inf gives 0
    const Cdf cdf = CdfOf<kFunction, Out>(x);
    if (!d_out) return Store(out + at, x * cdf.value * gate_value, n);
    const Vec g = Load(d_out + at, n);
    Store(out + at, Fma(x, cdf.derivative, cdf.value) * gate_value * g, n);
    if (gate) Store(d_gate + at, x * cdf.value * g, n);
  });
}

template <Function kFunction>
void ActivateWith(const Activation& p, Index first, Index end) {
  WithType(p.dtype, [&]<class T>(T) {
    (p.wide ? ActivateAs<T, float, kFunction> : ActivateAs<T, T, kFunction>)(p, first, end);
  });
}

inline void Activate(const Activation& p, Index first, Index end) {
  if (p.function == Function::kGelu) ActivateWith<Function::kGelu>(p, first, end);
  if (p.function == Function::kGeluTanh) ActivateWith<Function::kGeluTanh>(p, first, end);
  if (p.function == Function::kSilu) ActivateWith<Function::kSilu>(p, first, end);
  if (p.function == Function::kRelu) ActivateWith<Function::kRelu>(p, first, end);
  if (p.function == Function::kRelu2) ActivateWith<Function::kRelu2>(p, first, end);
}

}  // namespace sunformer::SUNFORMER_ISA
