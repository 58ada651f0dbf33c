// Finds the driver's calls in the library that torch has loaded.
#include "gpu/launch/driver.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <atomic>

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace wrnnt {
namespace {

// Set once. With no lock, there is none for a forked child to find held.
std::atomic<const Driver*> the_driver{nullptr};

// Neither loads a library, and both keep it loaded until the process ends.
#ifdef _WIN32
void* find_library(const char* name) {
  HMODULE library = nullptr;
  GetModuleHandleExA(GET_MODULE_HANDLE_EX_FLAG_PIN, name, &library);
  return library;
}

auto find_symbol(void* library, const char* name) {
  return GetProcAddress(static_cast<HMODULE>(library), name);
}
#else
void* find_library(const char* name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

auto find_symbol(void* library, const char* name) { return dlsym(library, name); }
#endif

// Fills in the driver's calls. Returns the name of one that is missing, or null.
const char* find_calls(Driver& driver) {
  const char* missing = nullptr;
  const auto find = [&](auto& call, const char* name) {
    const auto symbol = find_symbol(driver.library, name);
    memcpy(&call, &symbol, sizeof call);
    if (!symbol && !missing) missing = name;
  };
  if (driver.hip) {
    find(driver.exchange_capture_mode, "hipThreadExchangeStreamCaptureMode");
    find(driver.unload_module, "hipModuleUnload");
    find(driver.get_function, "hipModuleGetFunction");
    find(driver.get_function_attribute, "hipFuncGetAttribute");
    find(driver.launch_kernel, "hipModuleLaunchKernel");
    find(driver.device_address, "hipHostGetDevicePointer");
    find(driver.hip_current_device, "hipGetDevice");
    find(driver.hip_set_device, "hipSetDevice");
    find(driver.hip_load_module, "hipModuleLoadData");
    find(driver.hip_memory, "hipMemGetInfo");
    find(driver.hip_take_last_error, "hipGetLastError");
    find(driver.hip_error_name, "hipGetErrorName");
    find(driver.hip_error_text, "hipGetErrorString");
  } else {  // driver 418, the oldest that we support, has all of these
    find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
    find(driver.unload_module, "cuModuleUnload");
    find(driver.get_function, "cuModuleGetFunction");
    find(driver.get_function_attribute, "cuFuncGetAttribute");
    // Not its _ptsz form, in which stream 0 is the thread's own and not torch's default stream.
    find(driver.launch_kernel, "cuLaunchKernel");
    find(driver.device_address, "cuMemHostGetDevicePointer_v2");
    find(driver.cuda_init, "cuInit");
    find(driver.cuda_get_device, "cuDeviceGet");
    find(driver.cuda_retain_primary_context, "cuDevicePrimaryCtxRetain");
    find(driver.cuda_current_context, "cuCtxGetCurrent");
    find(driver.cuda_context_device, "cuCtxGetDevice");
    find(driver.cuda_push_context, "cuCtxPushCurrent_v2");
    find(driver.cuda_pop_context, "cuCtxPopCurrent_v2");
    find(driver.cuda_load_module, "cuModuleLoadDataEx");
    find(driver.cuda_error_name, "cuGetErrorName");
    find(driver.cuda_error_text, "cuGetErrorString");
  }
  return missing;
}

}  // namespace

const Driver* bound_driver() { return the_driver.load(std::memory_order_acquire); }

const char* Driver::error_name(int error) const {
  const char* name = hip ? hip_error_name(error) : nullptr;
  if (!hip) cuda_error_name(error, &name);
  return name ? name : "no name";
}

const char* Driver::error_text(int error) const {
  const char* text = hip ? hip_error_text(error) : nullptr;
  if (!hip) cuda_error_text(error, &text);
  return text ? text : "an error that the driver does not know";
}

}  // namespace wrnnt

int wrnnt_gpu_bind(int kind, const char* library, char* message, int capacity) {
  using namespace wrnnt;
  Driver found = {};
  found.hip = kind == WRNNT_DRIVER_HIP;
  found.library = find_library(library);
  if (!found.library) {
    snprintf(message, capacity, "%s is not loaded in this process", library);
    return WRNNT_NO_DRIVER;
  }
  if (const char* missing = find_calls(found)) {
    snprintf(message, capacity, "%s has no function %s", library, missing);
    return WRNNT_MISSING_SYMBOL;
  }

  auto* kept = static_cast<Driver*>(malloc(sizeof found));
  if (!kept) {
    snprintf(message, capacity, "the host is out of memory");
    return WRNNT_TRY_AGAIN;
  }
  *kept = found;
  const Driver* earlier = nullptr;
  if (the_driver.compare_exchange_strong(earlier, kept)) return WRNNT_OK;
  free(kept);
  if (earlier->library == found.library && earlier->hip == found.hip) return WRNNT_OK;
  snprintf(message, capacity, "a GPU driver other than %s is already in use", library);
  return WRNNT_OTHER_DRIVER;
}
