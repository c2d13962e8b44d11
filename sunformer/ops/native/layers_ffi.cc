// XLA FFI handlers for norms, activations, cross-entropy, AdamW, Muon and amax. They check every
// buffer, and cut the work into tasks in a way that changes no bit of the results.
#include <functional>
#include <mutex>

#include "handler.h"

namespace sunformer {
namespace {

// Calls run(array, first, end) on ranges of arrays of these sizes, laid end to end.
template <class Run>
ffi::Future RunArrays(ffi::ThreadPool& pool, const std::vector<Index>& sizes, Run run) {
  std::vector<Index> starts = {0};
  for (const Index size : sizes) starts.push_back(starts.back() + size);
  const Index total = std::max<Index>(starts.back(), 1);
  return RunRanges(pool, total, 8 * kTaskElements, 0, [=](Index first, Index end, float*) {
    Index i = std::upper_bound(starts.begin(), starts.end(), first) - starts.begin() - 1;
    for (; i + 1 < std::ssize(starts) && starts[i] < end; ++i) {
      run(i, std::max(first, starts[i]) - starts[i], std::min(end, starts[i + 1]) - starts[i]);
    }
  });
}

// Takes x and the gain, with which both passes start, and returns the number of rows.
Index StartNorm(Norm& p, Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [rows, width] = Shape(buffers, "x");
  p.width = width;
  p.centred = Attribute<bool>(attributes, "centred");
  p.epsilon = Attribute<float>(attributes, "epsilon");
  p.x = buffers.Take<float>("x", ffi::F32, {rows, width});
  p.gain = buffers.Take<float>("gain", ffi::F32, {width});
  return rows;
}

ffi::Future NormForward(ffi::ThreadPool& pool, Buffers& buffers,
                        const ffi::Dictionary& attributes) {
  Norm p = {};
  const Index rows = StartNorm(p, buffers, attributes);
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.width});
  p.y = buffers.TakeOptional("y", buffers.PeekFloat("y", p.y_dtype), {rows, p.width});
  p.out = buffers.Take("out", buffers.PeekFloat("out", p.out_dtype), {rows, p.width});
  p.sum = buffers.TakeOptional<float>("sum", ffi::F32, {rows, p.width});
  Require(!p.y == !p.sum, "y and sum", "come together");
  return RunRanges(pool, rows, CeilDiv(kTaskElements, p.width), 0,
                   [p, run = KernelsFor(attributes).norm](Index first, Index end, float*) {
                     run(p, first, end);
                   });
}

ffi::Future NormBackward(ffi::ThreadPool& pool, Buffers& buffers,
                         const ffi::Dictionary& attributes) {
  Norm p = {};
  const Index rows = StartNorm(p, buffers, attributes);
  p.d_out = buffers.Take("d_out", buffers.PeekFloat("d_out", p.out_dtype), {rows, p.width});
  p.d_sum = buffers.TakeOptional<float>("d_sum", ffi::F32, {rows, p.width});
  p.dx = buffers.Take<float>("dx", ffi::F32, {rows, p.width});
  float* totals = buffers.Take<float>("d_affine", ffi::F32, {2, p.width});
  p.dy = buffers.TakeOptional("dy", buffers.PeekFloat("dy", p.y_dtype), {rows, p.width});

  // Each range has its own sums, and whichever ends last adds them all up in order.
  const Index piece = std::max(CeilDiv(kTaskElements, p.width), CeilDiv(rows, 64));
  const Index pieces = CeilDiv(rows, piece), size = 2 * p.width;
  const std::shared_ptr<float> sums = Allocate(pieces * size);
  if (!sums) return OutOfMemory(pieces * size);
  const auto remaining = std::make_shared<std::atomic<Index>>(pieces);
  return RunRanges(pool, rows, piece, 0,
                   [=, run = KernelsFor(attributes).norm_backward](Index first, Index end, float*) {
                     float* partial = sums.get() + first / piece * size;
                     std::fill_n(partial, size, 0.0f);
                     run(p, first, end, partial);
                     if (--*remaining) return;
                     std::fill_n(totals, size, 0.0f);
                     for (float* x = sums.get(); x < sums.get() + pieces * size; x += size) {
                       std::transform(x, x + size, totals, totals, std::plus());
                     }
                   });
}

ffi::Future Activate(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Index size = buffers.Peek("x").element_count();
  const Activation p = TakeActivation(buffers, attributes);
  return RunRanges(pool, size, kTaskElements, 0,
                   [p, run = KernelsFor(attributes).activation](Index first, Index end, float*) {
                     run(p, first, end);
                   });
}

ffi::Future SoftmaxLoss(ffi::ThreadPool& pool, Buffers& buffers,
                        const ffi::Dictionary& attributes) {
  const auto [rows, classes] = Shape(buffers, "logits");
  CrossEntropy p = {};
  p.classes = classes;
  p.without_target = Attribute<bool>(attributes, "without_target");
  p.logits = buffers.Take<float>("logits", ffi::F32, {rows, classes});
  p.targets = buffers.Take<std::int32_t>("targets", ffi::S32, {rows});
  p.weights = buffers.Take<float>("weights", ffi::F32, {rows});
  p.losses = buffers.Take<float>("losses", ffi::F32, {rows});
  const ffi::DataType dtype = buffers.PeekFloat("d_logits", p.dtype);
  p.d_logits = buffers.TakeOptional("d_logits", dtype, {rows, classes});
  return RunRanges(pool, rows, CeilDiv(kTaskElements, classes), classes,
                   [p, run = KernelsFor(attributes).cross_entropy](
                       Index first, Index end, float* scratch) { run(p, first, end, scratch); });
}

// Applies AdamW to every leaf. Operands are the settings, then every gradient, mu, nu and weight.
// Results are every update, mu and nu. The moments are in place, and an update may be.
ffi::Future UpdateLeaves(ffi::ThreadPool& pool, Buffers& buffers,
                         const ffi::Dictionary& attributes) {
  const auto decays = Attribute<ffi::Span<const float>>(attributes, "decays");
  const AdamW p = *buffers.Take<AdamW>("settings", ffi::F32, {sizeof(AdamW) / sizeof(float)});
  std::vector<AdamLeaf> leaves(decays.size());
  std::vector<Index> sizes;
  for (AdamLeaf& leaf : leaves) {
    leaf.decay_factor = decays[sizes.size()];
    sizes.push_back(buffers.Peek("gradient").element_count());
    leaf.gradient = buffers.TakeFloats("gradient", sizes.back());
  }
  const auto each = [&](const char* name, auto use) {
    for (std::size_t i = 0; i < leaves.size(); ++i) {
      use(leaves[i], buffers.TakeFloats(name, sizes[i]));
    }
  };
  each("mu", [](AdamLeaf& leaf, float* x) { leaf.mu = x; });
  each("nu", [](AdamLeaf& leaf, float* x) { leaf.nu = x; });
  each("weights", [](AdamLeaf& leaf, float* x) { leaf.weights = x; });
  each("update", [](AdamLeaf& leaf, float* x) { leaf.update = x; });
  each("mu", [](AdamLeaf& leaf, float* x) { Require(x == leaf.mu, "mu", "must be aliased"); });
  each("nu", [](AdamLeaf& leaf, float* x) { Require(x == leaf.nu, "nu", "must be aliased"); });

  return RunArrays(pool, sizes,
                   [=, run = KernelsFor(attributes).adamw](Index i, Index first, Index end) {
                     run(p, leaves[i], first, end);
                   });
}

// Orthogonalizes each operand into its result. A matrix is one task, and the costliest start first.
ffi::Future Orthogonalize(ffi::ThreadPool& pool, Buffers& buffers,
                          const ffi::Dictionary& attributes) {
  NewtonSchulz settings = {};
  settings.steps = Attribute<Index>(attributes, "steps");
  Require(settings.steps > 0, "steps", "must be positive");
  settings.a = Attribute<float>(attributes, "a");
  settings.b = Attribute<float>(attributes, "b");
  settings.c = Attribute<float>(attributes, "c");
  settings.epsilon = Attribute<float>(attributes, "epsilon");

  struct Stack {
    Index count, rows, columns;
    const float* x;
  };
  std::vector<Stack> stacks(buffers.Left() / 2);
  for (Stack& stack : stacks) {
    stack.count = buffers.Dimension("x", 0);
    stack.rows = buffers.Dimension("x", 1);
    stack.columns = buffers.Dimension("x", 2);
    stack.x = buffers.Take<float>("x", ffi::F32, {stack.count, stack.rows, stack.columns});
  }
  const Kernels& kernels = KernelsFor(attributes);
  std::vector<NewtonSchulz> matrices;
  Index scratch = 0;
  for (const auto [count, rows, columns, x] : stacks) {
    float* const out = buffers.Take<float>("out", ffi::F32, {count, rows, columns});
    NewtonSchulz p = settings;
    p.rows = rows, p.columns = columns;
    scratch = std::max(scratch, kernels.newton_schulz_scratch(p));
    for (Index at = 0; at < count * rows * columns; at += rows * columns) {
      p.x = x + at, p.out = out + at;
      matrices.push_back(p);
    }
  }
  std::sort(matrices.begin(), matrices.end(), [](const auto& one, const auto& other) {
    return one.rows * one.columns > other.rows * other.columns;
  });
  return RunTasks(pool, matrices.size(), 1, scratch,
                  [matrices, run = kernels.newton_schulz](Index task, bool, float* scratch) {
                    run(matrices[task], scratch);
                  });
}

ffi::Future Amax(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  std::vector<std::pair<DType, const void*>> arrays;
  std::vector<Index> sizes;
  while (buffers.Left() > 1) {
    const ffi::AnyBuffer& x = buffers.TakeAny("x");
    arrays.emplace_back(FloatType("x", x.element_type()), x.untyped_data());
    sizes.push_back(x.element_count());
  }
  auto* peak = buffers.Take<std::int32_t>("peak", ffi::F32, {});
  *peak = 0;
  const auto lock = std::make_shared<std::mutex>();
  return RunArrays(pool, sizes,
                   [=, run = KernelsFor(attributes).amax_bits](Index i, Index first, Index end) {
                     const std::int32_t bits = run(arrays[i].first, arrays[i].second, first, end);
                     const std::lock_guard guard(*lock);
                     *peak = std::max(*peak, bits);
                   });
}

// Returns its first operand in place, once all of them are ready.
ffi::Future Barrier(ffi::ThreadPool&, Buffers& buffers, const ffi::Dictionary&) {
  const void* x = buffers.TakeAny("x").untyped_data();
  buffers.TakeAny("earlier");
  Require(buffers.TakeAny("result").untyped_data() == x, "x", "must be aliased");
  return Finished();
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerNormForward, NormForward);
SUNFORMER_HANDLER(SunformerNormBackward, NormBackward);
SUNFORMER_HANDLER(SunformerActivate, Activate);
SUNFORMER_HANDLER(SunformerSoftmaxLoss, SoftmaxLoss);
SUNFORMER_HANDLER(SunformerAdamW, UpdateLeaves);
SUNFORMER_HANDLER(SunformerOrthogonalize, Orthogonalize);
SUNFORMER_HANDLER(SunformerLargest, Amax);
SUNFORMER_HANDLER(SunformerPass, Barrier);
