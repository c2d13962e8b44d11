// XLA FFI handlers for messages: int8 compression, and cutting them into their parts. ops/wire.py
// and ops/columns.py call them.
#include <cstring>
#include <functional>

#include "handler.h"

namespace sunformer {
namespace {

// std::bit_cast, which GCC 10 lacks.
template <class To, class From>
To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Values in int8 with one scale. A message is a run of these. One thread keeps up with a network,
// so there is no copy per instruction set.
struct Block {
  static constexpr Index kValues = 128;
  std::int8_t values[kValues];
  std::uint8_t scale[2];  // a bfloat16, low byte first
};

void Quantize(const float* __restrict values, Block& __restrict block) {
  std::int32_t amax = 0;  // as integers, NaNs sort above infinity
  for (Index i = 0; i < Block::kValues; ++i) {
    amax = std::max(amax, BitCast<std::int32_t>(values[i]) & 0x7fffffff);
  }
  if (amax >= 0x7f800000) {
    block = {{}, {0xc0, 0x7f}};
    return;
  }
  const float least = std::max(BitCast<float>(amax) * (1.0f / 127), 0x1p-126f);
  const std::uint32_t scale = (BitCast<std::uint32_t>(least) + 0xffff) >> 16;
  const float inverse = 1 / BitCast<float>(scale << 16);
  for (Index i = 0; i < Block::kValues; ++i) {  // the last bit of 1.5 * 2^23 is 1
    block.values[i] = BitCast<std::int32_t>(values[i] * inverse + 0x1.8p23f);
  }
  block.scale[0] = scale, block.scale[1] = scale >> 8;
}

void Dequantize(const Block& __restrict block, const float* addend, float* __restrict values) {
  const float scale = BitCast<float>(block.scale[0] << 16 | block.scale[1] << 24);
  for (Index i = 0; i < Block::kValues; ++i) values[i] = block.values[i] * scale;
  if (addend) std::transform(values, values + Block::kValues, addend, values, std::plus());
}

ffi::Future QuantizeBlocks(ffi::ThreadPool&, Buffers& buffers, const ffi::Dictionary&) {
  const Index blocks = Shape(buffers, "values").first;
  const auto* values = buffers.Take<float>("values", ffi::F32, {blocks, Block::kValues});
  auto* message = buffers.Take<Block>("message", ffi::U8, {blocks, sizeof(Block)});
  for (Index i = 0; i < blocks; ++i) Quantize(values + i * Block::kValues, message[i]);
  return Finished();
}

ffi::Future DequantizeBlocks(ffi::ThreadPool&, Buffers& buffers, const ffi::Dictionary&) {
  const Index blocks = Shape(buffers, "message").first;
  const auto* message = buffers.Take<Block>("message", ffi::U8, {blocks, sizeof(Block)});
  const auto* addend = buffers.TakeOptional<float>("addend", ffi::F32, {blocks, Block::kValues});
  auto* values = buffers.Take<float>("values", ffi::F32, {blocks, Block::kValues});
  for (Index i = 0, at = 0; i < blocks; ++i, at += Block::kValues) {
    Dequantize(message[i], addend ? addend + at : nullptr, values + at);
  }
  return Finished();
}

ffi::Future CopyColumns(ffi::ThreadPool&, Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [rows, columns] = Shape(buffers, "x");
  const auto* x = buffers.Take<float>("x", ffi::F32, {rows, columns});
  for (const Index offset : Attribute<ffi::Span<const std::int64_t>>(attributes, "offsets")) {
    const Index width = buffers.Dimension("part", 1);
    auto* part = buffers.Take<float>("part", ffi::F32, {rows, width});
    Require(0 <= offset && offset + width <= columns, "part", "lies outside x");
    for (Index row = 0; row < rows; ++row) {
      std::copy_n(x + row * columns + offset, width, part + row * width);
    }
  }
  return Finished();
}

}  // namespace
}  // namespace sunformer

SUNFORMER_HANDLER(SunformerEncode, QuantizeBlocks);
SUNFORMER_HANDLER(SunformerDecode, DequantizeBlocks);
SUNFORMER_HANDLER(SunformerColumns, CopyColumns);
