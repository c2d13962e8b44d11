// Activations and their gradients, with an optional gate. Each is x times a step from 0 to 1.
#pragma once

#include "functions.h"

namespace sunformer::SUNFORMER_ISA {

struct Step {
  Vec height, slope;
};

SUNFORMER_INLINE Vec Abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

template <class Out>
SUNFORMER_INLINE Step Sigmoid(Vec x) {
  const Vec decay = Exp2<Out>(Abs(x) * -kLog2E), upper = Reciprocal<Out>(1.0f + decay);
  return {x < 0.0f ? decay * upper : upper, decay * upper * upper};
}

// The normal distribution, by formula 26.2.17 of Abramowitz and Stegun, to within 1e-7.
template <class Out>
SUNFORMER_INLINE Step Normal(Vec x) {
  const Vec density = Exp2<Out>(x * x * (-0.5f * kLog2E)) * 0.398942280f;
  const Vec t = Reciprocal<Out>(1.0f + 0.2316419f * Abs(x));
  const Vec series =
      Polynomial(t, 0.319381530f, -0.356563782f, 1.781477937f, -1.821255978f, 1.330274429f);
  const Vec tail = density * t * series;
  return {x < 0.0f ? tail : 1.0f - tail, density};
}

template <Function kFunction, class Out>
SUNFORMER_INLINE Step StepOf(Vec x) {
  if (kFunction == Function::kGelu) return Normal<Out>(x);
  if (kFunction == Function::kSilu) return Sigmoid<Out>(x);
  if (kFunction == Function::kRelu) return {x > 0.0f ? Splat(1) : Vec{}, Vec{}};
  constexpr float kLinear = 1.595769122f, kCubic = kLinear * 0.044715f;  // tanh u = 2 σ(2u) - 1
  const Step step = Sigmoid<Out>(x * (kLinear + kCubic * x * x));
  return {step.height, step.slope * (kLinear + 3 * kCubic * x * x)};
}

template <class T, class Out, Function kFunction>
void ActivateAs(const Activation& p, Index first, Index end) {
  const T *xs = static_cast<const T*>(p.x), *gate = static_cast<const T*>(p.gate);
  const Out* d_out = static_cast<const Out*>(p.d_out);
  Out *out = static_cast<Out*>(p.out), *d_gate = static_cast<Out*>(p.d_gate);
  EachVector(first, end, [&](Index at, Index n) SUNFORMER_LAMBDA {
    const Vec given = Load(xs + at, n), times = gate ? Load(gate + at, n) : Splat(1);
    const Vec x = kFunction == Function::kRelu ? Larger(Vec{}, given) : given;  // -inf gives 0
    const Step step = StepOf<kFunction, Out>(x);
    if (!d_out) return Store(out + at, x * step.height * times, n);
    const Vec g = Load(d_out + at, n);
    Store(out + at, Fma(x, step.slope, step.height) * times * g, n);
    if (gate) Store(d_gate + at, x * step.height * g, n);
  });
}

template <Function kFunction>
void ActivateBy(const Activation& p, Index first, Index end) {
  WithType(p.dtype, [&]<class T>(T) {
    (p.wide ? ActivateAs<T, float, kFunction> : ActivateAs<T, T, kFunction>)(p, first, end);
  });
}

inline void Activate(const Activation& p, Index first, Index end) {
  if (p.function == Function::kGelu) ActivateBy<Function::kGelu>(p, first, end);
  if (p.function == Function::kGeluTanh) ActivateBy<Function::kGeluTanh>(p, first, end);
  if (p.function == Function::kSilu) ActivateBy<Function::kSilu>(p, first, end);
  if (p.function == Function::kRelu) ActivateBy<Function::kRelu>(p, first, end);
}

}  // namespace sunformer::SUNFORMER_ISA
