// Muon's Newton-Schulz iteration, in the Gram form that ops/newton_schulz.py derives.
//
// Every product but the last is of two symmetric matrices that commute, or of X with itself. So it
// is symmetric, and only its lower triangle is computed. One thread does all of a matrix, whose
// four squares then stay in its cache.
#pragma once

#include "gemm.h"

namespace sunformer::SUNFORMER_ISA {

class NewtonSchulzTask {
 public:
  NewtonSchulzTask(const NewtonSchulz& p, Arena& arena)
      : p_(p),
        n_(Min(p.rows, p.columns)),
        gram_(arena.Take(n_ * n_)),
        z_(arena.Take(n_ * n_)),
        q_(arena.Take(n_ * n_)),
        spare_(arena.Take(n_ * n_)),
        gemm_scratch_(arena.Take(GemmScratch())) {}

  void Run() {
    const bool is_wide = p_.rows <= p_.columns;
    Matmul gram = Product(n_, n_, Max(p_.rows, p_.columns), p_.x, p_.x, gram_);
    gram.a_transposed = !is_wide;
    gram.b_transposed = is_wide;
    MultiplySymmetric(gram);

    float trace = 0;
    for (Index i = 0; i < n_; ++i) trace += gram_[i * n_ + i];
    const float scale = 1 / (__builtin_sqrtf(trace) + p_.epsilon);
    Scale(gram_, scale * scale);

    for (Index step = 0; step < p_.steps; ++step) {
      EvaluatePolynomial();
      if (step == 0) {
        std::memcpy(q_, z_, n_ * n_ * sizeof(float));
      } else {
        MultiplySquares(z_, q_, spare_);
        Swap(q_, spare_);
      }
      if (step + 1 == p_.steps) break;
      MultiplySquares(gram_, z_, spare_);
      MultiplySquares(z_, spare_, gram_);
    }
    Scale(q_, scale);
    Multiply(Product(p_.rows, p_.columns, n_, is_wide ? q_ : p_.x, is_wide ? p_.x : q_, p_.out));
  }

 private:
  static constexpr Index kRowTile = 192, kColumnTile = 1024, kDepthTile = 256;

  static Matmul Product(Index M, Index N, Index K, const float* a, const float* b, float* out) {
    Matmul p = {};
    p.dtype = p.out_dtype = DType::kFloat32;
    p.M = M, p.N = N, p.K = K;
    p.row_tile = kRowTile, p.column_tile = kColumnTile, p.depth_tile = kDepthTile;
    p.a = a, p.b = b, p.out = out;
    return p;
  }

  static Index GemmScratch() {
    Arena sizes(nullptr);
    const Matmul deep = Product(1, 1, 2 * kDepthTile, nullptr, nullptr, nullptr);
    GemmTask<float>(deep, sizes);
    return sizes.used();
  }

  static void Swap(float*& a, float*& b) {
    float* const first = a;
    a = b, b = first;
  }

  void Multiply(const Matmul& p) const {
    Arena arena(gemm_scratch_);
    GemmTask<float> task(p, arena);
    for (Index row = 0; row < p.M; row += kRowTile) {
      for (Index column = 0; column < p.N; column += kColumnTile) task.Run(row, column);
    }
  }

  void MultiplySymmetric(Matmul p) const {
    p.lower = true;
    Multiply(p);
    Mirror(static_cast<float*>(p.out));
  }

  void MultiplySquares(const float* a, const float* b, float* out) const {
    MultiplySymmetric(Product(n_, n_, n_, a, b, out));
  }

  // Copies the lower triangle over the upper one, a square of vectors at a time.
  void Mirror(float* x) const {
    const Index n = n_, whole = n / kLanes * kLanes;
    for (Index top = 0; top < whole; top += kLanes) {
      for (Index left = 0; left <= top; left += kLanes) {
        Vec square[kLanes];
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) square[i] =
            Load(x + (top + i) * n + left);
        Transpose(square);
        SUNFORMER_UNROLL for (int i = 0; i < kLanes; ++i) {
          float* const to = x + (left + i) * n + top;
          Store(to, left < top ? square[i] : Ints(LaneIndex()) > i ? square[i] : Load(to));
        }
      }
    }
    for (Index row = whole; row < n; ++row) {
      for (Index column = 0; column < row; ++column) x[column * n + row] = x[row * n + column];
    }
  }

  void Scale(float* x, float factor) const {
    EachVector(0, n_ * n_, [&](Index at, Index n) SUNFORMER_LAMBDA {
      Store(x + at, Load(x + at, n) * factor, n);
    });
  }

  // Sets Z = a I + b R + c R^2, where R is the Gram matrix.
  void EvaluatePolynomial() const {
    MultiplySquares(gram_, gram_, z_);
    float* const z = z_;
    const float *gram = gram_, b = p_.b, c = p_.c;
    EachVector(0, n_ * n_, [&](Index at, Index n) SUNFORMER_LAMBDA {
      Store(z + at, Fma(Splat(c), Load(z + at, n), Load(gram + at, n) * b), n);
    });
    for (Index i = 0; i < n_; ++i) z[i * n_ + i] += p_.a;
  }

  const NewtonSchulz& p_;
  const Index n_;
  float *const gram_, *const z_, *q_, *spare_, *const gemm_scratch_;
};

}  // namespace sunformer::SUNFORMER_ISA
