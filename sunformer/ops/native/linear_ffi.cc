// XLA FFI handlers for matrix products. They check every buffer, and cut the work into tasks in a
// way that changes no bit of the results.
#include <tuple>

#include "handler.h"

namespace sunformer {
namespace {

constexpr Index kTaskMultiplyAdds = 1 << 21;
constexpr Index kMostColumns = 2048;  // bounds the sums that wait between slices of the depth
constexpr Index kThinSums = 6144;     // a thin task's results stay in the first-level cache

// The size, in whole units, of the fewest equal pieces that are each about `most` or less.
Index EvenPiece(Index length, Index most, Index unit) {
  return CeilDiv(CeilDiv(length, CeilDiv(length, most)), unit) * unit;
}

Index Size(const ffi::Dictionary& attributes, const char* name) {
  const Index size = Attribute<Index>(attributes, name);
  Require(size > 0, name, "must be positive");
  return size;
}

void ChooseThinTiles(Linear& p, Index threads) {
  const Index shares = std::clamp<Index>(p.N * p.K / (4 * kTaskElements), 1, threads);
  const Index across = CeilDiv(CeilDiv(p.N, kThinSums / p.M), shares) * shares;
  p.row_tile = p.M;
  p.column_tile = EvenPiece(p.N, CeilDiv(p.N, across), kPanel);
}

// Each cut across packs A again, and each cut down packs or reads B again, at `b_cost` of that. So
// the result is cut only until the threads have equal shares.
void ChooseTiles(Linear& p, Index most_rows, double b_cost, Index threads) {
  threads = std::clamp<Index>(p.M * p.N / CeilDiv(kTaskMultiplyAdds, p.K), 1, threads);
  Index down = CeilDiv(p.M, most_rows);
  Index across = p.depth_tile < p.K ? CeilDiv(p.N, kMostColumns) : 1;
  while (down * across < 16 * threads && down * across % threads) {
    ++(p.M / down > b_cost * p.N / across && p.M / down > kLinearRows ? down : across);
  }
  p.row_tile = EvenPiece(p.M, CeilDiv(p.M, down), kLinearRows);
  p.column_tile = EvenPiece(p.N, CeilDiv(p.N, across), kPanel);
}

Linear TakeA(Buffers& buffers, const ffi::Dictionary& attributes) {
  Linear p = {};
  const ffi::DataType dtype = buffers.PeekFloat("a", p.dtype);
  p.a_transposed = Attribute<bool>(attributes, "a_transposed");
  std::tie(p.M, p.K) = Shape(buffers, "a");
  p.a = buffers.Take("a", dtype, {p.M, p.K});
  if (p.a_transposed) std::swap(p.M, p.K);
  return p;
}

void TakeResult(Linear& p, Buffers& buffers) {
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.N});
  p.addend = buffers.TakeOptional<float>("addend", ffi::F32, {p.M, p.N});
  p.out = buffers.Take("out", buffers.PeekFloat("out", p.out_dtype), {p.M, p.N});
}

template <class Table>
ffi::Future RunTiles(ffi::ThreadPool& pool, const Table& kernels, const Linear& p) {
  const Index down = CeilDiv(p.M, p.row_tile), across = CeilDiv(p.N, p.column_tile);
  return RunTasks(pool, down * across, 1, kernels.linear_scratch(p),
                  [=, run = kernels.linear](Index task, bool, float* scratch) {
                    run(p, task % down * p.row_tile, task / down * p.column_tile, scratch);
                  });
}

ffi::Future Multiply(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const ffi::DataType dtype = buffers.Peek("a").element_type();
  Linear p = TakeA(buffers, attributes);
  p.b_transposed = Attribute<bool>(attributes, "b_transposed");
  const auto [height, width] = Shape(buffers, "b");
  p.N = p.b_transposed ? height : width;
  Require((p.b_transposed ? width : height) == p.K, "b", "must have a's depth");
  p.b = buffers.Take("b", dtype, {height, width});
  TakeResult(p, buffers);
  p.b_sums = buffers.TakeOptional<float>("b_sums", ffi::F32, {p.N});

  const Index most_rows = Size(attributes, "rows");
  p.depth_tile = EvenPiece(p.K, Size(attributes, "depth"), kPanel);
  p.thin = p.M <= kThinRows && !p.a_transposed && !p.b_sums;
  const Kernels& kernels = KernelsFor(attributes);
  if (!p.thin) {
    ChooseTiles(p, most_rows, 1, Threads(pool));
    return RunTiles(pool, kernels, p);
  }
  ChooseThinTiles(p, Threads(pool));
  return RunBriefly(
      pool, Threads(pool), CeilDiv(p.N, p.column_tile), kernels.linear_scratch(p), [](float*) {},
      [&](Index task, float* scratch) { kernels.linear(p, 0, task * p.column_tile, scratch); });
}

// The words and the scales of an Int8Pack with so many lines and so deep.
std::pair<std::int32_t*, float*> TakePacked(Buffers& buffers, Index lines, Index depth) {
  const Index padded = CeilDiv(lines, kPanel) * kPanel;
  const Index words = CeilDiv(depth, kRotation) * kRotation / 4;
  return {buffers.Take<std::int32_t>("words", ffi::S32, {padded, words}),
          buffers.Take<float>("scales", ffi::F32, {CeilDiv(depth, kInt8Block), padded})};
}

ffi::Future PackInt8(ffi::ThreadPool& pool, Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [height, width] = Shape(buffers, "b");
  const ffi::DataType dtype = buffers.Peek("b").element_type();
  const bool down = !Attribute<bool>(attributes, "b_transposed");
  Int8Pack p = {};
  p.b = {FloatType("b", dtype),
         buffers.Take("b", dtype, {height, width}),
         down ? width : height,
         down ? height : width,
         down,
         Attribute<bool>(attributes, "rotated")};
  std::tie(p.words, p.scales) = TakePacked(buffers, p.b.lines, p.b.depth);
  p.sums = buffers.TakeOptional<float>("sums", ffi::F32, {p.b.lines});

  const Int8Kernels& kernels = InstructionSetFor(attributes).int8;
  const Index piece = CeilDiv(4 * kTaskElements, kPanel * p.b.depth) * kPanel;
  return RunRanges(pool, p.b.lines, piece, kernels.pack_scratch(p),
                   [p, run = kernels.pack](Index first, Index end, float* scratch) {
                     run(p, first, end, scratch);
                   });
}

// A's slice takes at most `bytes`. It is deep before it is tall, so that few sums have to wait.
void ChooseInt8Tiles(Linear& p, const ffi::Dictionary& attributes, Index threads) {
  const Index bytes = Size(attributes, "bytes"), most_rows = Size(attributes, "rows");
  p.depth_tile = EvenPiece(p.K, std::max(2 * bytes / most_rows, kInt8Block), kInt8Block);
  const Index rows = std::clamp<Index>(bytes / std::min(p.depth_tile, p.K), 1, most_rows);
  ChooseTiles(p, rows, 0.2, threads);
}

ffi::Future MultiplyInt8(ffi::ThreadPool& pool, Buffers& buffers,
                         const ffi::Dictionary& attributes) {
  Linear p = TakeA(buffers, attributes);
  p.N = Size(attributes, "columns");
  p.rotated = Attribute<bool>(attributes, "rotated");
  std::tie(p.b, p.b_scales) = TakePacked(buffers, p.N, p.K);
  TakeResult(p, buffers);
  ChooseInt8Tiles(p, attributes, Threads(pool));
  return RunTiles(pool, InstructionSetFor(attributes).int8, p);
}

// B is a `Quantized` of ops/quantized.py.
ffi::Future MultiplyStored(ffi::ThreadPool& pool, Buffers& buffers,
                           const ffi::Dictionary& attributes) {
  const Int8Kernels& kernels = InstructionSetFor(attributes).int8;
  Linear p = {};
  std::tie(p.M, p.K) = Shape(buffers, "a");
  p.a = buffers.Take("a", buffers.PeekFloat("a", p.dtype), {p.M, p.K});
  p.N = Size(attributes, "columns"), p.rotated = true;

  const Index lines = CeilDiv(p.N, kPanel) * kPanel, turns = CeilDiv(p.K, kRotation);
  const Index width = kernels.ribbon, ribbons = lines / width;
  p.steps = buffers.TakeOptional<std::uint8_t>("steps", ffi::U8, {ribbons, turns, width});
  p.b = buffers.Take("values", kernels.offset || p.steps ? ffi::U8 : ffi::S8,
                     {ribbons, turns * kRotation / (p.steps ? 8 : 4), width, 4});
  p.b_scales = buffers.Take<float>("scales", ffi::F32, {CeilDiv(p.K, kInt8Block), lines});
  p.bias = buffers.TakeOptional<float>("bias", ffi::F32, {p.N});
  p.out = buffers.Take("out", ffi::F32, {p.M, p.N});

  if (p.M > kThinRows) {
    ChooseInt8Tiles(p, attributes, Threads(pool));
    Crew::Wake(pool, Threads(pool));
    return RunTiles(pool, kernels, p);
  }
  return RunBriefly(
      pool, p.N * p.K / (2 * kTaskElements), CeilDiv(p.N, width), kernels.thin_scratch(p),
      [&](float* scratch) { kernels.thin_rows(p, scratch); },
      [&](Index task, float* scratch) { kernels.thin_ribbon(p, task * width, scratch); });
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerMultiply, Multiply);
SUNFORMER_HANDLER(SunformerPackInt8, PackInt8);
SUNFORMER_HANDLER(SunformerMultiplyInt8, MultiplyInt8);
SUNFORMER_HANDLER(SunformerMultiplyStored, MultiplyStored);
