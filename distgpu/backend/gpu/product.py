"""cuBLAS's matrix product, with a wide result: `cupy.matmul` would round it to the input's type."""

import cupy as cp
import numpy as np

from distgpu.backend.protocol import Array

_CUDA_R_32I = 10  # a cudaDataType that CuPy has no name for


def product(x: Array, y: Array) -> Array:
    """`x @ y.T` for float16 in float32, or for int8 in int32."""
    cublas, runtime = cp.cuda.cublas, cp.cuda.runtime  # cuBLAS is loaded on first use
    result: np.dtype
    if x.dtype == np.int8:
        result = np.dtype(np.int32)
        given, wide, compute = runtime.CUDA_R_8I, _CUDA_R_32I, cublas.CUBLAS_COMPUTE_32I
    else:
        result = np.dtype(np.float32)
        given, wide, compute = runtime.CUDA_R_16F, runtime.CUDA_R_32F, cublas.CUBLAS_COMPUTE_32F
    out, width = cp.empty((len(x), len(y)), result), x.shape[1]
    one, zero = np.ones(1, result), np.zeros(1, result)
    # cuBLAS reads arrays by columns, so it is asked for the transpose.
    cublas.gemmEx(
        *(cp.cuda.device.get_cublas_handle(), cublas.CUBLAS_OP_T, cublas.CUBLAS_OP_N),
        *(len(y), len(x), width, one.ctypes.data),
        *(y.data.ptr, given, width),
        *(x.data.ptr, given, width),
        *(zero.ctypes.data, out.data.ptr, wide, len(y)),
        *(compute, cublas.CUBLAS_GEMM_DEFAULT),
    )
    return out
