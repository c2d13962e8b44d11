// Tiles of 64 rows in shared memory, and their two matmuls on the tensor cores. A block is four
// warps, and each has 16 of the rows.
//
// A tile is a panel for each 64 columns. A panel's row is eight chunks of 16 bytes, and chunk c of
// row r is stored at c ^ (r % 8). That swizzle spreads a column of chunks over all the banks.
//
// A 64 x 64 result is 32 floats a thread. `mma` leaves entry i at row `Row(i)` and
// column `Column(i)`, and that is also how it takes a left operand from registers. So scores go
// from one matmul to the next without touching memory.
#pragma once

#include "vectors.cuh"

namespace sunformer::cuda {

inline constexpr int kTile = 64, kTileThreads = 128, kPanelBytes = kTile * 128;
template <int kWidth>
inline constexpr int kTileBytes = kWidth / 64 * kPanelBytes;

using Shared = std::uint32_t;  // an address in shared memory
using Square = float[32];
using Operand = std::uint32_t[16];  // a Square, rounded to 16 bits

// Returns which of a thread's two rows has entry i.
SUNFORMER_DEVICE constexpr int Half(int i) { return i / 2 % 2; }
SUNFORMER_DEVICE int Row(int i) {
  return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * Half(i);
}
SUNFORMER_DEVICE int Column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

template <class Visit>
SUNFORMER_DEVICE void EachEntry(Visit visit) {
  SUNFORMER_UNROLL
  for (int i = 0; i < 32; ++i) visit(i);
}

template <class T>
SUNFORMER_DEVICE void Round(Operand& to, const Square& x) {
  SUNFORMER_UNROLL
  for (int i = 0; i < 16; ++i) to[i] = Pack<T>(x[2 * i], x[2 * i + 1]);
}

SUNFORMER_DEVICE Shared Chunk(Shared tile, int row, int chunk) {
  return tile + chunk / 8 * kPanelBytes + row * 128 + ((chunk ^ row) & 7) * 16;
}

// Starts to copy 16 bytes, or to write zeros if they are not `real`.
SUNFORMER_DEVICE void Fetch(Shared to, const void* from, bool real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(real ? 16 : 0));
}

// One head of an array shaped (B, length, heads, width).
template <class T>
struct Head {
  T* data;
  int length, stride, width;

  SUNFORMER_DEVICE Head(const void* array, Index example, int head, int length, int heads,
                        int width)
      : data((T*)array + (example * length * heads + head) * width),
        length(length),
        stride(heads * width),
        width(width) {}

  SUNFORMER_DEVICE T* RowAt(int row) const { return data + Index(row) * stride; }

  // Starts to copy the rows from `first` on. What lies past the array's edges is 0.
  template <int kWidth>
  SUNFORMER_DEVICE void FetchTile(Shared tile, int first) const {
    const int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
    const T* from = RowAt(first + row) + chunk * 8;
    tile = Chunk(tile, row, chunk);
    SUNFORMER_UNROLL
    for (int down = 0; down < kTile; down += 16, from += 16 * stride) {
      SUNFORMER_UNROLL
      for (int across = 0; across < kWidth; across += 64) {
        const bool real = first + row + down < length && chunk * 8 + across < width;
        Fetch(tile + across / 64 * kPanelBytes + down * 128, from + across, real);
      }
    }
  }

  // Writes sums from row `first` and panel `panel` on, each row times its own factor.
  template <int kPanels>
  SUNFORMER_DEVICE void Write(const Square (&sums)[kPanels], int first, int panel,
                              const float (&factors)[2]) const {
    SUNFORMER_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      EachEntry([&](int i) {
        const int row = first + Row(i), column = (panel + p) * 64 + Column(i);
        if (i % 2 || row >= length || column >= width) return;
        const float factor = factors[Half(i)];
        *reinterpret_cast<std::uint32_t*>(RowAt(row) + column) =
            Pack<T>(sums[p][i] * factor, sums[p][i + 1] * factor);
      });
    }
  }
};

#define SUNFORMER_4(x, i) "+f"(x[i]), "+f"(x[i + 1]), "+f"(x[i + 2]), "+f"(x[i + 3])
// Emits instruction(name of T in PTX).
#define SUNFORMER_TYPED(T, instruction)    \
  if constexpr (std::is_same_v<T, half>) { \
    instruction("f16");                    \
  } else {                                 \
    instruction("bf16");                   \
  }

// Loads four 8 x 8 matrices. Each eight lanes give the addresses of one's rows.
#define SUNFORMER_LDMATRIX(how, x, at)                                                   \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                          \
               : "r"(at))

// Adds a warp's 16 x 16 by 16 x 16 product to the columns from 16 n on.
template <class T>
SUNFORMER_DEVICE void Multiply(Square& x, int n, const std::uint32_t* a, const std::uint32_t* b) {
  SUNFORMER_UNROLL
  for (int i = 0; i < 2; ++i) {
#define SUNFORMER_STEP(type)                                                 \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : SUNFORMER_4(x, 8 * n + 4 * i)                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[2 * i]), "r"(b[2 * i + 1]))
    SUNFORMER_TYPED(T, SUNFORMER_STEP)
#undef SUNFORMER_STEP
  }
}

template <class T>
SUNFORMER_DEVICE void CompareStep(Square& x, Shared a, Shared b, int k) {
  const int lane = threadIdx.x % 32;
  std::uint32_t left[4], right[4];
  if (k == 0) EachEntry([&](int i) { x[i] = 0; });
  SUNFORMER_LDMATRIX("", left, Chunk(a, threadIdx.x / 32 * 16 + lane % 16, 2 * k + lane / 16));
  SUNFORMER_UNROLL
  for (int n = 0; n < 4; ++n) {
    SUNFORMER_LDMATRIX("", right,
                       Chunk(b, 16 * n + lane / 16 * 8 + lane % 8, 2 * k + lane / 8 % 2));
    Multiply<T>(x, n, left, right);
  }
}

template <class T>
SUNFORMER_DEVICE void MixStep(Square& x, const Operand& a, Shared panel, int k) {
  const int lane = threadIdx.x % 32;
  std::uint32_t right[4];
  SUNFORMER_UNROLL
  for (int n = 0; n < 4; ++n) {
    SUNFORMER_LDMATRIX(".trans", right, Chunk(panel, 16 * k + lane % 16, 2 * n + lane / 16));
    Multiply<T>(x, n, a + 4 * k, right);
  }
}

// Waits until every thread's fetches are in shared memory, and all have left the tiles before.
SUNFORMER_DEVICE void AwaitFetches() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// x = a b^T, for two tiles.
template <class T, int kWidth>
SUNFORMER_DEVICE void Compare(Square& x, Shared a, Shared b) {
  SUNFORMER_UNROLL
  for (int k = 0; k < kWidth / 16; ++k) CompareStep<T>(x, a, b, k);
}

// sums += a b, for the panels of a tile from `b` on.
template <class T, int kPanels>
SUNFORMER_DEVICE void Mix(Square (&sums)[kPanels], const Operand& a, Shared b) {
  SUNFORMER_UNROLL
  for (int k = 0; k < kTile / 16; ++k) {
    SUNFORMER_UNROLL
    for (int p = 0; p < kPanels; ++p) MixStep<T>(sums[p], a, b + p * kPanelBytes, k);
  }
}

}  // namespace sunformer::cuda
