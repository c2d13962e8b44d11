// Attention scores between a tile of queries and a tile of keys: mask, softcap, bias and dropout.
#pragma once

#include "tiles.cuh"

namespace sunformer::cuda {

struct Problem : Attention {
  // (B, tiles, 2), or null: bounds on each tile's segment ids, in any one order of the ids.
  const int2 *q_bounds, *k_bounds;
  // (B, H, T), from the pass for dq to the pass for dk and dv. See `Query`.
  float4* queries;
};

// Returns `random_bits` of ops/dropout.py.
SUNFORMER_DEVICE std::uint32_t RandomBits(std::uint32_t seed, std::uint32_t position) {
  std::uint32_t x = position * 0x9e3779b9u + seed;
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

SUNFORMER_DEVICE int TilesIn(Index length) { return (length + kTile - 1) / kTile; }

// A block owns one tile, whose entries are the rows of its scores, and visits tiles of the other
// kind, whose entries are the columns. `Bits` has bit i for entry i of a Square.
template <bool kOwnsKeys>
class View {
 public:
  using Bits = std::uint32_t;
  const int example, own;  // own is the first of its rows
  int end;                 // of the tiles to visit

  SUNFORMER_DEVICE View(const Problem& p, int example, int tile)
      : example(example),
        own(tile * kTile),
        p_(p),
        rows_(kOwnsKeys ? p.S : p.T),
        columns_(kOwnsKeys ? p.T : p.S) {
    const Index level = Index(p.offsets[2 * example]) - p.offsets[2 * example + 1];
    const Index least = level - p.behind, most = level + p.ahead;  // of key - query
    least_ = Clamp(kOwnsKeys ? -most : least);
    most_ = Clamp(kOwnsKeys ? -least : most);
    first_ = max(own + least_, 0) / kTile;
    end = TilesIn(max(min(own + kTile + most_, columns_), 0));
    if (p.q_segments)
      bounds_ = (kOwnsKeys ? p.k_bounds : p.q_bounds)[example * TilesIn(rows_) + tile];
  }

  SUNFORMER_DEVICE int First() const { return From(first_); }

  // Returns the first tile from this one on that may hold something visible, or one at or past
  // `end`.
  SUNFORMER_DEVICE int From(int tile) const {
    if (!p_.q_segments) return tile;
    for (; tile < end; tile += 32) {
      const int2 other = OtherBounds(min(tile + int(threadIdx.x % 32), end - 1));
      const Bits meets = __ballot_sync(kWholeWarp, other.x <= bounds_.y && bounds_.x <= other.y);
      if (meets) return tile + __ffs(meets) - 1;
    }
    return tile;
  }

  // Turns q . k into scores, with -inf for what is hidden. Calls slope(i, x) under a softcap.
  template <class Slope>
  SUNFORMER_DEVICE void Score(Square& x, int head, int tile, Slope slope) const {
    // Rounded here in every pass, or a huge score would differ from its own row's peak.
    EachEntry([&](int i) { x[i] = __fmul_rn(x[i], p_.scale); });
    if (p_.softcap) {
      const float factor = 2 * kLog2E / p_.softcap;
      EachEntry([&](int i) {
        const float squashed = 1 - __fdividef(2, Exp2(x[i] * factor) + 1);
        x[i] = __fmul_rn(squashed, p_.softcap);
        slope(i, 1 - squashed * squashed);
      });
    }
    if (p_.bias.data) EachEntry([&](int i) { x[i] += __ldg(At(p_.bias, head, tile, i)); });
    HideByPosition(x, tile);
    if (p_.q_segments) HideBySegment(x, tile);
    if (p_.mask.data) {
      EachEntry([&](int i) { x[i] = __ldg(At(p_.mask, head, tile, i)) ? x[i] : -INFINITY; });
    }
  }

  SUNFORMER_DEVICE std::uint32_t Stream(int head, int query) const {
    if (!p_.seeds) return 0;
    return RandomBits(p_.seeds[example * p_.H + head], unsigned(p_.offsets[2 * example]) + query);
  }

  // Returns the weights that dropout keeps. stream(i) is the `Stream` of entry i's query.
  template <class Streams>
  SUNFORMER_DEVICE Bits Kept(int tile, Streams stream) const {
    const std::uint32_t first = p_.offsets[2 * example + 1] + (kOwnsKeys ? own : tile * kTile);
    Bits kept = 0;
    EachEntry([&](int i) {
      const std::uint32_t key = first + (kOwnsKeys ? Row(i) : Column(i));
      kept |= Bits(RandomBits(stream(i), key) >= p_.drop_below) << i;
    });
    return kept;
  }

  // Returns entry i's address in an array over queries and keys. Past an edge it is the last one's.
  template <class T>
  SUNFORMER_DEVICE T* At(const Broadcast<T>& array, int head, int tile, int i) const {
    const int row = min(own + Row(i), rows_ - 1);
    const int column = min(tile * kTile + Column(i), columns_ - 1);
    return array.data + example * array.example + head * array.head +
           row * (kOwnsKeys ? array.key : array.query) +
           Index(column) * int(kOwnsKeys ? array.query : array.key);
  }

 private:
  static SUNFORMER_DEVICE int Clamp(Index x) {
    return max(min(x, Index{1} << 30), -(Index{1} << 30));
  }

  SUNFORMER_DEVICE int2 OtherBounds(int tile) const {
    return __ldg((kOwnsKeys ? p_.q_bounds : p_.k_bounds) + example * TilesIn(columns_) + tile);
  }

  // Rows past the edge are left alone, since nothing of theirs is ever written.
  SUNFORMER_DEVICE void HideByPosition(Square& x, int tile) const {
    const int first = tile * kTile, apart = first - own;
    if (least_ <= apart - (kTile - 1) && apart + kTile - 1 <= most_ && first + kTile <= columns_) {
      return;
    }
    EachEntry([&](int i) {
      const int from = Row(i) + least_ - apart;
      const int to = min(Row(i) + most_ - apart, columns_ - 1 - first);
      x[i] = from <= Column(i) && Column(i) <= to ? x[i] : -INFINITY;
    });
  }

  SUNFORMER_DEVICE void HideBySegment(Square& x, int tile) const {
    const int2 other = OtherBounds(tile);
    if (bounds_.x == bounds_.y && other.x == other.y) return;
    const int* of_rows = (kOwnsKeys ? p_.k_segments : p_.q_segments) + Index(example) * rows_;
    const int* of_columns = (kOwnsKeys ? p_.q_segments : p_.k_segments) + Index(example) * columns_;
    EachEntry([&](int i) {
      const int row = __ldg(of_rows + min(own + Row(i), rows_ - 1));
      const int column = __ldg(of_columns + min(tile * kTile + Column(i), columns_ - 1));
      x[i] = row == column ? x[i] : -INFINITY;
    });
  }

  const Problem& p_;
  const int rows_, columns_;
  int least_, most_;  // of column - row, for what is visible
  int first_;
  int2 bounds_;
};

}  // namespace sunformer::cuda
