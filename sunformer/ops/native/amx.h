// The GEMM microkernel for Intel AMX, which has 8 tiles of 16 rows of 16 words. One instruction
// multiplies two tiles of words, in the layouts that microkernel.h uses, and adds to a third.
//
// These are written as assembly because GCC's intrinsics do not say that they touch memory.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

#if defined(__AMX_INT8__)
inline constexpr bool kHasAmx = true;

// Configures the tiles for its lifetime. Each task makes one, since other libraries on the same
// thread configure them differently.
struct AmxScope {
  AmxScope() {
    alignas(64) static constexpr struct {
      std::uint8_t palette[16] = {1};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" ::"m"(kShapes));
  }
  ~AmxScope() { asm volatile("tilerelease"); }
};
#else
inline constexpr bool kHasAmx = false;
struct AmxScope {};
#endif

// One of the 8 tile registers. Strides count words.
template <int kTile>
struct Tile {
  static SUNFORMER_INLINE void Zero() { asm volatile("tilezero %%tmm%c0" ::"i"(kTile)); }
  static SUNFORMER_INLINE void Load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  // Loads an operand that is read once, without pushing the other out of the first-level cache.
  static SUNFORMER_INLINE void Stream(const void* from, Index stride) {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }
  static SUNFORMER_INLINE void Store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }
  // Adds tile kLeft times tile kRight to this one. A word is two bfloat16 numbers and the sums are
  // float32, or it is four int8 and they are int32.
  template <Index kPerWord, int kLeft, int kRight>
  static SUNFORMER_INLINE void MultiplyAdd() {
    if constexpr (kPerWord == 2) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kTile), "i"(kLeft), "i"(kRight));
    } else {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kTile), "i"(kLeft), "i"(kRight));
    }
  }
};

inline constexpr Index kTileSide = 16, kSquare = 2 * kTileSide;

// Calls function(tile, its row, its column) for the four tiles that hold a square of sums.
template <class Function>
SUNFORMER_INLINE void EachQuarter(Function function) {
  function(Tile<0>{}, 0, 0), function(Tile<1>{}, 0, kTileSide);
  function(Tile<2>{}, kTileSide, 0), function(Tile<3>{}, kTileSide, kTileSide);
}

// Computes a kSquare x kSquare block of C, from rows of A and a micro-panel of B that is as wide.
// Both are padded with zeros to 16 words. Each tile that is loaded serves two multiplications.
// `meanwhile` runs on the vector units at each step.
template <Index kPerWord, bool kAdd, class Word, class Meanwhile>
SUNFORMER_INLINE void AmxMicrokernel(const Word* a, Index a_row, const Word* b, Index words,
                                     Word* c, Meanwhile meanwhile) {
  EachQuarter([&](auto tile, Index row, Index column) SUNFORMER_LAMBDA {
    kAdd ? tile.Load(c + row * kSquare + column, kSquare) : tile.Zero();
  });
  for (Index w = 0; w < words; w += kTileSide, b += kTileSide * kSquare) {
    Tile<4>::Stream(a + w, a_row), Tile<6>::Load(b, kSquare);
    Tile<0>::MultiplyAdd<kPerWord, 4, 6>();
    Tile<7>::Load(b + kTileSide, kSquare);
    Tile<1>::MultiplyAdd<kPerWord, 4, 7>();
    Tile<5>::Stream(a + kTileSide * a_row + w, a_row);
    Tile<2>::MultiplyAdd<kPerWord, 5, 6>();
    Tile<3>::MultiplyAdd<kPerWord, 5, 7>();
    meanwhile();
  }
  EachQuarter([&](auto tile, Index row, Index column)
                  SUNFORMER_LAMBDA { tile.Store(c + row * kSquare + column, kSquare); });
}

// Runs tile multiplications with no loads, to measure the peak rate, and returns the FLOPs. Their
// speed depends on the power that they draw, so the operands are not zeros.
template <Index kPerWord>
double AmxPeakLoop(Index iterations) {
  [[maybe_unused]] const AmxScope unit;
  std::uint32_t noise[kTileSide * kTileSide];
  for (std::uint32_t i = 0; i < kTileSide * kTileSide; ++i) {
    noise[i] = (i * 0x9e3779b9u & 0x80ff80ff) | 0x3f003f00;
  }
  Tile<4>::Load(noise, kTileSide), Tile<5>::Load(noise, kTileSide);
  for (Index n = 0; n < iterations / 4; ++n) {
    EachQuarter([](auto tile, Index, Index)
                    SUNFORMER_LAMBDA { tile.template MultiplyAdd<kPerWord, 4, 5>(); });
  }
  return 2.0 * (iterations / 4 * 4) * kTileSide * kTileSide * kTileSide * kPerWord;
}

}  // namespace sunformer::SUNFORMER_ISA
