// XLA FFI handlers for matmuls: GEMM and GEMV, in floats and int8. They check every buffer, and cut
// the work into tasks in a way that changes no bit of the results.
#include <array>
#include <tuple>

#include "grouped_gemm.h"
#include "handler.h"

namespace sunformer {
namespace {

constexpr Index kTaskMultiplyAdds = 1 << 21;
constexpr Index kMaxColumns = 2048;  // bounds the sums that wait between slices of the depth
constexpr Index kGemvSums = 6144;    // a GEMV task's results stay in the first-level cache

// Returns the size, in whole units, of the fewest equal pieces that are each about `limit` or less.
Index EvenPiece(Index length, Index limit, Index unit) {
  return CeilDiv(CeilDiv(length, CeilDiv(length, limit)), unit) * unit;
}

Index Size(const ffi::Dictionary& attributes, const char* name) {
  const Index size = Attribute<Index>(attributes, name);
  Require(size > 0, name, "must be positive");
  return size;
}

void ChooseGemvTiles(Matmul& p, Index threads) {
  const Index shares = std::clamp<Index>(p.N * p.K / (4 * kTaskElements), 1, threads);
  const Index across = CeilDiv(CeilDiv(p.N, kGemvSums / p.M), shares) * shares;
  p.row_tile = p.M;
  p.column_tile = EvenPiece(p.N, CeilDiv(p.N, across), kPanel);
}

// Sets a GEMM's row and column tiles. Each cut across packs A again, and each cut down packs or
// reads B again, at `b_cost` of that. So the result is cut only until the threads have equal
// shares.
void ChooseTiles(Matmul& p, Index max_rows, double b_cost, Index threads) {
  threads = std::clamp<Index>(p.M * p.N / CeilDiv(kTaskMultiplyAdds, p.K), 1, threads);
  Index down = CeilDiv(p.M, max_rows);
  Index across = p.depth_tile < p.K ? CeilDiv(p.N, kMaxColumns) : 1;
  while (down * across < 16 * threads && down * across % threads) {
    const bool is_tall = p.M / down > b_cost * p.N / across && p.M / down > kGemmRows;
    ++(is_tall ? down : across);
  }
  p.row_tile = EvenPiece(p.M, CeilDiv(p.M, down), kGemmRows);
  p.column_tile = EvenPiece(p.N, CeilDiv(p.N, across), kPanel);
}

Matmul TakeA(Buffers& buffers, const ffi::Dictionary& attributes) {
  Matmul p = {};
  const ffi::DataType dtype = buffers.PeekFloat("a", p.dtype);
  p.a_transposed = Attribute<bool>(attributes, "a_transposed");
  std::tie(p.M, p.K) = Shape(buffers, "a");
  p.a = buffers.Take("a", dtype, {p.M, p.K});
  if (p.a_transposed) std::swap(p.M, p.K);
  return p;
}

void TakeResult(Matmul& p, Buffers& buffers, const Groups& groups) {
  const Index height = p.a_transposed ? groups.count() * p.M : p.M;
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {groups.count() * p.N});
  p.addend = buffers.TakeOptional<float>("addend", ffi::F32, {p.M, p.N});
  Require(!(groups && p.addend), "addend", "does not go with groups");
  p.out = buffers.Take("out", buffers.PeekFloat("out", p.out_dtype), {height, p.N});
}

// Runs every tile of every part, as chosen by cut(part, threads). Parts differ in size, so where
// there are several, they are cut until each thread has a few.
template <class Table, class Cut>
ffi::Future RunTiles(ffi::ThreadPool& pool, const Table& kernels, std::vector<Matmul> parts,
                     Cut cut) {
  Index work = 0, scratch = 0;
  for (const Matmul& p : parts) work += p.M * p.K;
  const Index shares = Threads(pool) * (parts.size() > 1 ? 4 : 1);
  std::vector<std::array<Index, 3>> tasks;
  for (Matmul& p : parts) {
    cut(p, CeilDiv(shares * p.M * p.K, work));
    scratch = std::max(scratch, kernels.matmul_scratch(p));
    for (Index column = 0; column < p.N; column += p.column_tile) {
      for (Index row = 0; row < p.M; row += p.row_tile) {
        tasks.push_back({&p - parts.data(), row, column});
      }
    }
  }
  const Index count = tasks.size();
  return RunTasks(pool, count, 1, scratch,
                  [parts = std::move(parts), tasks = std::move(tasks), run = kernels.matmul](
                      Index task, bool, float* scratch) {
                    const auto [part, row, column] = tasks[task];
                    run(parts[part], row, column, scratch);
                  });
}

// Returns the shape of one of the `stacked` matrices in B.
std::pair<Index, Index> ShapeOfB(const Buffers& buffers, Index stacked) {
  const auto [height, width] = Shape(buffers, "b");
  Require(height % stacked == 0, "b", "must have a part for each group");
  return {height / stacked, width};
}

ffi::Future FloatMatmul(ffi::ThreadPool& pool, Buffers& buffers,
                        const ffi::Dictionary& attributes) {
  const Groups groups(buffers);
  const ffi::DataType dtype = buffers.Peek("a").element_type();
  Matmul p = TakeA(buffers, attributes);
  p.b_transposed = Attribute<bool>(attributes, "b_transposed");
  Require(!(groups && p.a_transposed && p.b_transposed), "b", "must have the groups' rows");
  const Index stacked = p.a_transposed ? 1 : groups.count();
  const auto [height, width] = ShapeOfB(buffers, stacked);
  p.N = p.b_transposed ? height : width;
  Require((p.b_transposed ? width : height) == p.K, "b", "must have a's depth");
  p.b = buffers.Take("b", dtype, {stacked * height, width});
  TakeResult(p, buffers, groups);
  p.b_sums = buffers.TakeOptional<float>("b_sums", ffi::F32, {groups.count() * p.N});

  const Index max_rows = Size(attributes, "rows"), max_depth = Size(attributes, "depth");
  const auto is_gemv = [](const Matmul& p) {
    return p.M <= kGemvRows && !p.a_transposed && !p.b_sums;
  };
  const auto cut = [&](Matmul& p, Index threads) {
    p.depth_tile = EvenPiece(p.K, max_depth, kPanel);
    p.gemv = is_gemv(p);
    p.gemv ? ChooseGemvTiles(p, threads) : ChooseTiles(p, max_rows, 1, threads);
  };
  const Kernels& kernels = KernelsFor(attributes);
  if (groups || !is_gemv(p)) return RunTiles(pool, kernels, Split(p, groups), cut);
  cut(p, Threads(pool));
  return RunOnSpinPool(
      pool, Threads(pool), CeilDiv(p.N, p.column_tile), kernels.matmul_scratch(p), [](float*) {},
      [&](Index task, float* scratch) { kernels.matmul(p, 0, task * p.column_tile, scratch); });
}

// Takes the words and the scales of an Int8Pack for each group, with so many lines and so deep in
// all.
std::pair<std::int32_t*, float*> TakePacked(Buffers& buffers, Index groups, Index lines,
                                            Index depth) {
  const Index padded = CeilDiv(lines, kPanel) * kPanel;
  const Index words = PackedCapacity(groups, depth, kRotation) * kRotation / 4;
  return {
      buffers.Take<std::int32_t>("words", ffi::S32, {padded, words}),
      buffers.Take<float>("scales", ffi::F32, {PackedCapacity(groups, depth, kInt8Block), padded})};
}

ffi::Future PackInt8(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Groups groups(buffers);
  const bool is_stacked = Attribute<bool>(attributes, "stacked");
  const Index stacked = is_stacked ? groups.count() : 1;
  const auto [height, width] = ShapeOfB(buffers, stacked);
  const ffi::DataType dtype = buffers.Peek("b").element_type();
  const bool down = !Attribute<bool>(attributes, "b_transposed");
  Require(!groups || is_stacked || down, "b", "must have the groups' rows");
  Int8Pack p = {};
  p.b = {FloatType("b", dtype),
         buffers.Take("b", dtype, {stacked * height, width}),
         down ? width : height,
         down ? height : width,
         down,
         Attribute<bool>(attributes, "rotated")};
  std::tie(p.words, p.scales) = TakePacked(buffers, groups.count(), p.b.lines, stacked * p.b.depth);
  p.sums = buffers.TakeOptional<float>("sums", ffi::F32, {groups.count() * p.b.lines});

  const Int8Kernels& kernels = InstructionSetFor(attributes).int8;
  const std::vector<Int8Pack> parts = Split(p, groups, is_stacked);
  const Index piece = CeilDiv(4 * kTaskElements, kPanel * p.b.depth) * kPanel;
  const Index padded = CeilDiv(p.b.lines, piece) * piece;  // so that no range is in two parts
  return RunRanges(pool, parts.size() * padded, piece, kernels.pack_scratch(p),
                   [=, run = kernels.pack](Index first, Index end, float* scratch) {
                     const Index start = first / padded * padded;
                     run(parts[first / padded], first - start, std::min(end - start, p.b.lines),
                         scratch);
                   });
}

// Runs int8 GEMMs. A's slice takes at most `bytes`. It is deep before it is tall, so that few sums
// have to wait.
ffi::Future RunInt8Tiles(ffi::ThreadPool& pool, const ffi::Dictionary& attributes,
                         std::vector<Matmul> parts) {
  const Index bytes = Size(attributes, "bytes"), max_rows = Size(attributes, "rows");
  const auto cut = [&](Matmul& p, Index threads) {
    p.depth_tile = EvenPiece(p.K, std::max(2 * bytes / max_rows, kInt8Block), kInt8Block);
    const Index rows = std::clamp<Index>(bytes / std::min(p.depth_tile, p.K), 1, max_rows);
    ChooseTiles(p, rows, 0.2, threads);
  };
  return RunTiles(pool, InstructionSetFor(attributes).int8, std::move(parts), cut);
}

ffi::Future Int8Matmul(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const Groups groups(buffers);
  Matmul p = TakeA(buffers, attributes);
  p.N = Size(attributes, "columns");
  p.rotated = Attribute<bool>(attributes, "rotated");
  const Index depth = p.a_transposed ? p.K : groups.count() * p.K;
  std::tie(p.b, p.b_scales) = TakePacked(buffers, groups.count(), p.N, depth);
  TakeResult(p, buffers, groups);
  return RunInt8Tiles(pool, attributes, Split(p, groups));
}

// Multiplies by int8 or int4 weights, which are a `Quantized` of ops/quantized.py.
ffi::Future QuantizedMatmul(ffi::ThreadPool& pool, Buffers& buffers,
                            const ffi::Dictionary& attributes) {
  const Int8Kernels& kernels = InstructionSetFor(attributes).int8;
  Matmul p = {};
  std::tie(p.M, p.K) = Shape(buffers, "a");
  p.a = buffers.Take("a", buffers.PeekFloat("a", p.dtype), {p.M, p.K});
  p.N = Size(attributes, "columns");
  p.rotated = true;

  const Index lines = CeilDiv(p.N, kPanel) * kPanel, rotations = CeilDiv(p.K, kRotation);
  const Index width = kernels.panel_width, panels = lines / width;
  p.steps = buffers.TakeOptional<std::uint8_t>("steps", ffi::U8, {panels, rotations, width});
  p.b = buffers.Take("values", kernels.offset || p.steps ? ffi::U8 : ffi::S8,
                     {panels, rotations * kRotation / (p.steps ? 8 : 4), width, 4});
  p.b_scales = buffers.Take<float>("scales", ffi::F32, {CeilDiv(p.K, kInt8Block), lines});
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.N});
  p.out = buffers.Take("out", ffi::F32, {p.M, p.N});

  if (p.M > kGemvRows) {
    SpinPool::Wake(pool, Threads(pool));
    return RunInt8Tiles(pool, attributes, {p});
  }
  return RunOnSpinPool(
      pool, p.N * p.K / (2 * kTaskElements), CeilDiv(p.N, width), kernels.gemv_scratch(p),
      [&](float* scratch) { kernels.gemv_quantize(p, scratch); },
      [&](Index task, float* scratch) { kernels.gemv_panel(p, task * width, scratch); });
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerMultiply, FloatMatmul);
SUNFORMER_HANDLER(SunformerPackInt8, PackInt8);
SUNFORMER_HANDLER(SunformerMultiplyInt8, Int8Matmul);
SUNFORMER_HANDLER(SunformerMultiplyStored, QuantizedMatmul);
