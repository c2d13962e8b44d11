// Software prefetch of the rows that a task will need next, while it multiplies the ones that it
// has.
//
// One head's rows lie a page or so apart, which the hardware's prefetcher does not follow, and at
// short lengths waiting for them would take as long as the arithmetic. So a task enqueues rows, and
// the microkernel requests their cache lines between its steps.
#pragma once

#include "simd.h"

namespace sunformer::SUNFORMER_ISA {

// A strided view of rows, such as consecutive positions of one head.
template <class T>
struct Rows {
  T* data;
  Index count, size, stride;

  T* operator[](Index row) const { return data + row * stride; }
};

// Returns up to `count` rows from position `first`, of an array shaped (B, length, heads, E).
template <class T, class Void>
Rows<T> HeadRows(Void* array, Index length, Index heads, Index E, Index example, Index head,
                 Index first, Index count) {
  T* data = static_cast<T*>(array) + ((example * length + first) * heads + head) * E;
  return {data, Min(count, length - first), E, heads * E};
}

class Prefetcher {
 public:
  // Walks over the cache lines of some rows.
  struct Cursor {
    const char* row;
    Index at, row_bytes, stride, rows;

    SUNFORMER_INLINE void Step() {
      __builtin_prefetch(row + at, 0, 2);
      if ((at += 64) >= row_bytes) at = 0, row += stride, --rows;
    }
  };

  // Adds rows to prefetch. The newest go first. It is only a hint, so the oldest may be dropped.
  template <class T>
  void Enqueue(Rows<T> rows) {
    constexpr Index kBytes = sizeof(T);
    if (rows.count <= 0) return;
    top_ = (top_ + 1) % kDepth;
    stack_[top_] = {reinterpret_cast<const char*>(rows.data), 0, rows.size * kBytes,
                    rows.stride * kBytes, rows.count};
  }

  SUNFORMER_INLINE Cursor& Next() {
    if (stack_[top_].rows <= 0) top_ = (top_ + kDepth - 1) % kDepth;
    return stack_[top_];
  }

  void Fetch(Index lines) {
    while (lines > 0) {
      Cursor& saved = Next();
      Cursor cursor = saved;
      if (cursor.rows <= 0) return;
      for (; lines && cursor.rows > 0; --lines) cursor.Step();
      saved = cursor;
    }
  }

 private:
  static constexpr unsigned kDepth = 16;
  Cursor stack_[kDepth] = {};
  unsigned top_ = 0;
};

}  // namespace sunformer::SUNFORMER_ISA
