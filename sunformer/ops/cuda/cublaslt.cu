// Matmuls of bfloat16 with the epilogues of cuBLASLt that XLA never asks for.
//
// Our matrices are row-major and cuBLASLt's are column-major, so it sees each one transposed, and
// computes (a b)' = b' a'. Our right operand is thus its A, and our columns are the rows of its D,
// along which its epilogues add and sum a bias.
#include <cublasLt.h>

#include <map>
#include <mutex>

#include "handler.cuh"

namespace sunformer::cuda {
namespace {

constexpr std::uint32_t kAlignment = 16;  // bytes: the least that XLA gives a buffer

void CheckBlas(cublasStatus_t status) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  throw std::runtime_error(std::string("cuBLASLt: ") + cublasLtGetStatusString(status));
}

// Returns the current device's handle. It holds no stream or workspace, so threads can share it.
cublasLtHandle_t DeviceHandle() {
  static std::mutex mutex;
  static std::map<int, cublasLtHandle_t> handles;
  int device;
  Check(cudaGetDevice(&device));
  const std::lock_guard lock(mutex);
  cublasLtHandle_t& handle = handles[device];
  if (!handle) {  // this may allocate, and XLA may be recording a CUDA graph
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    const cublasStatus_t status = cublasLtCreate(&handle);
    Check(cudaThreadExchangeStreamCaptureMode(&mode));
    CheckBlas(status);
  }
  return handle;
}

struct Matrix {
  void* data;
  Index rows, columns;  // as it is stored
  cudaDataType type = CUDA_R_16BF;

  cublasLtMatrixLayoutOpaque_t Layout() const {
    cublasLtMatrixLayoutOpaque_t layout;
    CheckBlas(cublasLtMatrixLayoutInit(&layout, type, columns, rows, columns));
    return layout;
  }
};

Matrix TakeMatrix(Buffers& buffers, const char* name) {
  const auto [rows, columns] = Shape(buffers, name);
  Require(columns % 8 == 0, name, "must have a multiple of 8 columns");
  return {buffers.Take(name, ffi::BF16, {rows, columns}), rows, columns};
}

// out = epilogue(left right), summed in float32.
struct Matmul {
  Matrix left, right, out;
  bool left_transposed = false, right_transposed = false;
  cublasLtEpilogue_t epilogue;
  void* bias = nullptr;        // or its gradient; in out's type
  void* gelu_input = nullptr;  // like out

  // The workspace is the call's last buffer.
  void Run(cudaStream_t stream, Buffers& buffers) const {
    cublasLtMatmulDescOpaque_t description;
    CheckBlas(cublasLtMatmulDescInit(&description, CUBLAS_COMPUTE_32F, CUDA_R_32F));
    const auto set = [&](cublasLtMatmulDescAttributes_t attribute, auto value) {
      CheckBlas(cublasLtMatmulDescSetAttribute(&description, attribute, &value, sizeof(value)));
    };
    set(CUBLASLT_MATMUL_DESC_TRANSA, right_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, left_transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_EPILOGUE, epilogue);
    if (bias) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias);
    if (gelu_input) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, gelu_input);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, std::int64_t{out.columns});
    }

    auto a = right.Layout(), b = left.Layout(), d = out.Layout();
    const float one = 1, zero = 0;
    const ffi::AnyBuffer& workspace = buffers.TakeAny("workspace");
    cublasLtMatmulPreferenceOpaque_t preference;
    CheckBlas(cublasLtMatmulPreferenceInit(&preference));
    const auto prefer = [&](cublasLtMatmulPreferenceAttributes_t attribute, auto value) {
      CheckBlas(
          cublasLtMatmulPreferenceSetAttribute(&preference, attribute, &value, sizeof(value)));
    };
    prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, std::uint64_t{workspace.size_bytes()});
    for (const auto attribute :
         {CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
          CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES}) {
      prefer(attribute, kAlignment);
    }
    // The parts of a split sum would otherwise be free to meet in the result's 16 bits.
    prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
           std::uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});

    // The heuristic's first choice is taken, so no clock decides the bits. cuBLASLt caches it.
    const cublasLtHandle_t handle = DeviceHandle();
    cublasLtMatmulHeuristicResult_t best;
    int found = 0;
    CheckBlas(cublasLtMatmulAlgoGetHeuristic(handle, &description, &a, &b, &d, &d, &preference, 1,
                                             &best, &found));
    if (!found) CheckBlas(CUBLAS_STATUS_NOT_SUPPORTED);
    CheckBlas(cublasLtMatmul(handle, &description, &one, right.data, &a, left.data, &b, &zero,
                             out.data, &d, out.data, &d, &best.algo, workspace.untyped_data(),
                             workspace.size_bytes(), stream));
  }
};

// hidden = x kernel + bias, and out = gelu(hidden).
void Gelu(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary&) {
  Matmul p;
  p.left = TakeMatrix(buffers, "x");
  p.right = TakeMatrix(buffers, "kernel");
  Require(p.left.columns == p.right.rows, "kernel", "must have a row for each column of x");
  const Index rows = p.left.rows, columns = p.right.columns;
  p.bias = buffers.TakeOptional("bias", ffi::BF16, {columns});
  p.out = {buffers.Take("out", ffi::BF16, {rows, columns}), rows, columns};
  p.gelu_input = buffers.Take("hidden", ffi::BF16, {rows, columns});
  p.epilogue = p.bias ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX;
  p.Run(stream, buffers);
}

// d_hidden = (dy kernel') * gelu'(hidden), where the kernel is that of the layer after the GELU.
void GeluGradient(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary&) {
  Matmul p;
  p.left = TakeMatrix(buffers, "dy");
  p.right = TakeMatrix(buffers, "kernel");
  p.right_transposed = true;
  Require(p.left.columns == p.right.columns, "kernel", "must have the columns of dy");
  const Index rows = p.left.rows, columns = p.right.rows;
  p.gelu_input = buffers.Take("hidden", ffi::BF16, {rows, columns});
  p.out = {buffers.Take("d_hidden", ffi::BF16, {rows, columns}), rows, columns};
  p.epilogue = CUBLASLT_EPILOGUE_DGELU;
  p.Run(stream, buffers);
}

// d_kernel = x' dy, and d_bias is the sum of dy's rows, both in float32.
void WeightGradients(cudaStream_t stream, Buffers& buffers, const ffi::Dictionary&) {
  Matmul p;
  p.left = TakeMatrix(buffers, "x");
  p.left_transposed = true;
  p.right = TakeMatrix(buffers, "dy");
  Require(p.left.rows == p.right.rows, "dy", "must have the rows of x");
  const Index rows = p.left.columns, columns = p.right.columns;
  p.out = {buffers.Take("d_kernel", ffi::F32, {rows, columns}), rows, columns, CUDA_R_32F};
  p.bias = buffers.Take("d_bias", ffi::F32, {columns});
  p.epilogue = CUBLASLT_EPILOGUE_BGRADA;
  p.Run(stream, buffers);
}

}  // namespace
}  // namespace sunformer::cuda

SUNFORMER_CUDA_HANDLER(SunformerCublasLtGelu, Gelu);
SUNFORMER_CUDA_HANDLER(SunformerCublasLtGeluGradient, GeluGradient);
SUNFORMER_CUDA_HANDLER(SunformerCublasLtWeightGradients, WeightGradients);
