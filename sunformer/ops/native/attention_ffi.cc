// XLA FFI handlers for flash attention. They check every buffer, then hand pointers to the kernels.
#include <algorithm>
#include <cstring>
#include <vector>

#include "attention_call.h"
#include "handler.h"

namespace sunformer {
namespace {

Index RoundTile(Index size, Index length, Index unit) {
  return CeilDiv(std::clamp<Index>(size, 1, length), unit) * unit;
}

// Finds the rows of a dense mask that show one run of keys, as causal, windowed and padded rows do.
// The kernels then never read those rows, which they would do in short pieces and for every head.
std::vector<KeyRun> FindRuns(const Attention& a) {
  const auto& mask = a.mask;
  if (!mask.data || !mask.query || !mask.key) return {};
  std::vector<KeyRun> runs((mask.example ? a.B : 1) * (mask.head ? a.H : 1) * a.T);
  const std::uint8_t* row = mask.data;
  const auto find = [&](int byte, Index from) {
    const void* found = std::memchr(row + from, byte, a.S - from);
    return std::int32_t(found ? static_cast<const std::uint8_t*>(found) - row : a.S);
  };
  for (KeyRun& run : runs) {
    const std::int32_t first = find(1, 0), end = find(0, first);
    run = {find(1, end) == a.S ? first : -1, end};
    row += a.S;
  }
  return runs;
}

struct Call : AttentionCall {
  const Kernels* kernels;
  std::vector<KeyRun> runs;  // which the tasks must keep alive

  Call(Buffers& buffers, const ffi::Dictionary& attributes)
      : AttentionCall(buffers, attributes, Attribute<bool>(attributes, "by_distance")),
        kernels(&KernelsFor(attributes)),
        runs(FindRuns(a)) {
    a.mask_runs = runs.empty() ? nullptr : runs.data();
    a.query_tile = RoundTile(Attribute<Index>(attributes, "query_tile"), a.T, kStrip);
    a.key_tile = RoundTile(Attribute<Index>(attributes, "key_tile"), a.S, kPanel);
  }
};

// Shrinks a tile until every thread has a few tasks. The kernels give the same bits for any size
// of the tile that a task owns.
Index SplitTile(Index tile, Index length, Index unit, Index heads, Index threads) {
  if (threads == 1) return tile;
  const Index pieces = (4 * threads + heads - 1) / heads;
  return std::min(tile, RoundTile((length + pieces - 1) / pieces, length, unit));
}

// Returns how many tasks a thread claims at once. With heads to spare it takes several, and
// prefetches each during the one before.
Index TasksPerClaim(Index heads, Index threads) {
  return std::clamp<Index>(heads / (4 * threads), 1, 8);
}

ffi::Future Forward(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  Call call(buffers, attributes);
  Attention& a = call.a;
  a.query_tile = SplitTile(a.query_tile, a.T, kStrip, a.B * a.H, Threads(pool));
  const bool single = a.T == 1 && !a.seeds && Attribute<bool>(attributes, "forward_only");
  const Pass pass = (single ? call.kernels->single_query : call.kernels->forward)(a);
  return RunTasks(pool, pass.tasks, TasksPerClaim(a.B * a.H, Threads(pool)), pass.scratch_floats,
                  [a, pass, runs = std::move(call.runs)](Index task, bool more, float* scratch) {
                    pass.run(a, task, more, scratch);
                  });
}

ffi::Future Backward(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  Call call(buffers, attributes);
  Attention& a = call.a;
  call.TakeGradients(buffers);
  if (const auto& d = a.d_bias; d.data) {
    const bool own_row = (d.example || a.B == 1) && (d.head || a.H == 1);
    const bool by_query = !call.by_distance && (d.query || a.T == 1);
    Require((d.key || a.S == 1) && (by_query || own_row), "d_bias",
            "is broadcast along axes that tasks cannot share");
  }

  if (!(call.by_distance && a.d_bias.data))
    a.key_tile = SplitTile(a.key_tile, a.S, kPanel, a.B * a.K, Threads(pool));
  const bool upcast = a.dtype != DType::kFloat32 && a.key_tile < a.S;
  const Index partial_floats = upcast ? a.B * a.T * a.H * a.E : 0;
  const Index shared_floats = partial_floats + a.B * a.H * a.T;
  Floats shared = Allocate(shared_floats);
  if (!shared) return OutOfMemory(shared_floats);
  a.dq_partial = upcast ? shared.get() : static_cast<float*>(a.dq);
  a.means = shared.get() + partial_floats;

  const Pass pass = call.kernels->backward(a);
  std::vector<Index> progress(pass.tasks);
  a.progress = progress.data();
  // Neighbours that share a bias wait for each other, so they belong on different threads.
  const Index batch = a.d_bias.data ? 1 : TasksPerClaim(a.B * a.K, Threads(pool));
  return RunTasks(pool, pass.tasks, batch, pass.scratch_floats,
                  [a, pass, shared = std::move(shared), progress = std::move(progress),
                   runs = std::move(call.runs)](Index task, bool more, float* scratch) {
                    pass.run(a, task, more, scratch);
                  });
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerAttentionForward, Forward);
SUNFORMER_HANDLER(SunformerAttentionBackward, Backward);
