// The few names of CUDA's that the kernels use, for AMD GPUs, over clang's builtins and the ROCm
// device libraries. With these, device code compiles without a ROCm installation.
// tests/build_pipeline/test_amd_code.py compares what they compile to with HIP's own headers.
#pragma once

#define __host__ __attribute__((host))
#define __device__ __attribute__((device))
#define __global__ __attribute__((global))
#define __shared__ __attribute__((shared))
#define __forceinline__ inline __attribute__((always_inline))
// The second argument asks NVIDIA's compiler for blocks per multiprocessor, and has no equivalent
// here.
#define __launch_bounds__(threads, ...) __attribute__((amdgpu_flat_work_group_size(1, (threads))))

extern "C" {
__device__ __attribute__((const)) unsigned long __ockl_get_local_size(unsigned dimension);
__device__ __attribute__((const)) unsigned long __ockl_get_num_groups(unsigned dimension);
__device__ __attribute__((convergent)) int __ockl_wgred_or_i32(int value);
__device__ __attribute__((pure)) double __ocml_exp_f64(double x);
__device__ __attribute__((pure)) double __ocml_log_f64(double x);
__device__ __attribute__((pure)) double __ocml_erfc_f64(double x);
__device__ __attribute__((pure)) float __ocml_exp2_f32(float x);
}

// Launches have one dimension.
struct AmdIndex {
  unsigned x;
};
#define threadIdx (AmdIndex{__builtin_amdgcn_workitem_id_x()})
#define blockIdx (AmdIndex{__builtin_amdgcn_workgroup_id_x()})
#define blockDim (AmdIndex{unsigned(__ockl_get_local_size(0))})
#define gridDim (AmdIndex{unsigned(__ockl_get_num_groups(0))})

#define WRNNT_AMD __device__ __forceinline__

// The barrier alone orders no memory: the fences make the block's writes visible across it.
WRNNT_AMD void __syncthreads() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

WRNNT_AMD int __syncthreads_or(int value) { return __ockl_wgred_or_i32(value != 0); }

WRNNT_AMD int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
WRNNT_AMD float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
WRNNT_AMD long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
WRNNT_AMD double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }

// The value held by lane `source` of the caller's group of `width` lanes, a power of two.
WRNNT_AMD int __shfl(int value, int source, int width) {
  const int lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  const int from = (lane & ~(width - 1)) + (source & (width - 1));
  return __builtin_amdgcn_ds_bpermute(from << 2, value);  // it counts bytes
}

WRNNT_AMD long long __shfl(long long value, int source, int width) {
  const unsigned long long low = unsigned(__shfl(int(value), source, width));
  const unsigned long long high = unsigned(__shfl(int(value >> 32), source, width));
  return static_cast<long long>(high << 32 | low);
}

WRNNT_AMD float __shfl(float value, int source, int width) {
  return __int_as_float(__shfl(__float_as_int(value), source, width));
}

WRNNT_AMD double __shfl(double value, int source, int width) {
  return __longlong_as_double(__shfl(__double_as_longlong(value), source, width));
}

WRNNT_AMD double exp(double x) { return __ocml_exp_f64(x); }
WRNNT_AMD double log(double x) { return __ocml_log_f64(x); }
WRNNT_AMD double erfc(double x) { return __ocml_erfc_f64(x); }
WRNNT_AMD float exp2f(float x) { return __ocml_exp2_f32(x); }
WRNNT_AMD float fmaxf(float a, float b) { return __builtin_fmaxf(a, b); }
WRNNT_AMD double fmax(double a, double b) { return __builtin_fmax(a, b); }

#undef WRNNT_AMD
