// Checked access to an XLA FFI call's buffers and attributes, for the CPU's handlers and the GPU's.
// An option that is absent arrives as an array with no elements.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace sunformer {

namespace ffi = xla::ffi;

inline void Require(bool condition, std::string_view name, const char* fault) {
  if (!condition) throw std::invalid_argument(std::string(name) + " " + fault);
}

template <class T>
T Attribute(const ffi::Dictionary& attributes, const char* name) {
  auto value = attributes.get<T>(name);
  Require(value.has_value(), name, "is missing or has the wrong type");
  return *value;
}

inline DType FloatType(const char* name, ffi::DataType dtype) {
  if (dtype == ffi::BF16) return DType::kBFloat16;
  if (dtype == ffi::F16) return DType::kFloat16;
  Require(dtype == ffi::F32, name, "must be float32, bfloat16 or float16");
  return DType::kFloat32;
}

// A call's operands and then its results, taken in order.
class Buffers {
 public:
  Buffers(ffi::RemainingArgs operands, ffi::RemainingRets results) {
    for (std::size_t i = 0; i < operands.size(); ++i) {
      all_.push_back(*operands.get<ffi::AnyBuffer>(i));
    }
    for (std::size_t i = 0; i < results.size(); ++i) {
      all_.push_back(**results.get<ffi::AnyBuffer>(i));
    }
  }

  const ffi::AnyBuffer& Peek(const char* name) const {
    Require(next_ < all_.size(), name, "is missing");
    return all_[next_];
  }

  // Returns the next buffer's dtype, which must be a float type, and sets `dtype` to match.
  ffi::DataType PeekFloat(const char* name, DType& dtype) const {
    dtype = FloatType(name, Peek(name).element_type());
    return Peek(name).element_type();
  }

  Index Dimension(const char* name, std::size_t axis) const {
    Require(axis < Peek(name).dimensions().size(), name, "has too few axes");
    return Peek(name).dimensions()[axis];
  }

  template <class T = void>
  T* Take(const char* name, ffi::DataType dtype, std::initializer_list<Index> shape) {
    const ffi::AnyBuffer& buffer = TakeAny(name);
    Require(buffer.element_type() == dtype, name, "has the wrong dtype");
    const auto actual = buffer.dimensions();
    Require(std::equal(actual.begin(), actual.end(), shape.begin(), shape.end()), name,
            "has the wrong shape");
    return static_cast<T*>(buffer.untyped_data());
  }

  template <class T = void>
  T* TakeOptional(const char* name, ffi::DataType dtype, std::initializer_list<Index> shape) {
    return SkipAbsent(name) ? nullptr : Take<T>(name, dtype, shape);
  }

  const ffi::AnyBuffer& TakeAny(const char* name) {
    Peek(name);
    return all_[next_++];
  }

  // Takes a float32 buffer of `count` elements, in any shape.
  float* TakeFloats(const char* name, std::size_t count) {
    const ffi::AnyBuffer& buffer = TakeAny(name);
    Require(buffer.element_type() == ffi::F32, name, "has the wrong dtype");
    Require(buffer.element_count() == count, name, "has the wrong size");
    return static_cast<float*>(buffer.untyped_data());
  }

  std::size_t Left() const { return all_.size() - next_; }

  bool SkipAbsent(const char* name) {
    if (Peek(name).element_count()) return false;
    ++next_;
    return true;
  }

 private:
  std::vector<ffi::AnyBuffer> all_;
  std::size_t next_ = 0;
};

// Returns the shape of the next buffer, which is a matrix.
inline std::pair<Index, Index> Shape(const Buffers& buffers, const char* name) {
  Require(buffers.Peek(name).element_count(), name, "must not be empty");
  return {buffers.Dimension(name, 0), buffers.Dimension(name, 1)};
}

inline Activation TakeActivation(Buffers& buffers, const ffi::Dictionary& attributes) {
  const auto [rows, width] = Shape(buffers, "x");
  const ffi::DataType dtype = buffers.Peek("x").element_type();
  const Index function = Attribute<Index>(attributes, "function");
  Require(0 <= function && function <= Index(Function::kRelu2), "function", "is not known");
  const bool wide = Attribute<bool>(attributes, "wide");
  const ffi::DataType others = wide ? ffi::F32 : dtype;
  const Activation p = {FloatType("x", dtype),
                        wide,
                        Function(function),
                        buffers.Take("x", dtype, {rows, width}),
                        buffers.TakeOptional("gate", dtype, {rows, width}),
                        buffers.TakeOptional("d_out", others, {rows, width}),
                        buffers.Take("out", others, {rows, width}),
                        buffers.TakeOptional("d_gate", others, {rows, width})};
  Require(!p.d_gate == !(p.gate && p.d_out), "d_gate", "comes with gate and d_out");
  return p;
}

inline Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }

}  // namespace sunformer
