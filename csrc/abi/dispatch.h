// Dispatches on a call's device and dtype. Each back end has the same functions, which take a Cpu
// or a Gpu first, so an entry point is written once for both.
#pragma once

#include "abi/describe.h"
#include "cpu/parallel.h"
#include "gpu/launch/shapes.h"

// Returns from the enclosing function if a call gives a status other than WRNNT_OK.
#define WRNNT_TRY(...) \
  if (const int status = (__VA_ARGS__)) return status

namespace wrnnt {

// Returns action(back end). An empty batch has no work.
template <typename Action>
int on_device(const wrnnt_call* call, Action action) {
  if (call->problem.layout.utterances == 0) return WRNNT_OK;
  return call->device.gpu < 0 ? action(Cpu{call->device}) : action(Gpu{call->device});
}

// Returns action(back end, a value of the scores' type).
template <typename Action>
int with_dtype(const wrnnt_call* call, Action action) {
  return on_device(call, [&](auto device) -> int {
    const int dtype = call->problem.scores.dtype;
    return dtype == WRNNT_FLOAT16    ? action(device, Half())
           : dtype == WRNNT_BFLOAT16 ? action(device, BFloat())
           : dtype == WRNNT_FLOAT32  ? action(device, float())
                                     : action(device, double());
  });
}

// Returns action(back end, a Real, the Batch of that Real).
template <typename Action>
int with_batch(const wrnnt_call* call, Pass pass, Action action) {
  return on_device(call, [&](auto device) -> int {
    return call->problem.scores.dtype == WRNNT_FLOAT64
               ? action(device, double(), batch_of<double>(*call, pass))
               : action(device, float(), batch_of<float>(*call, pass));
  });
}

// Writes the arcs' occupancies to px and py: a forward pass's result, or the gradient of given
// arcs.
template <typename Device, typename Real>
int write_occupancies(Device device, const Batch<Real>& batch, const wrnnt_incoming& incoming,
                      void* px, void* py) {
  const wrnnt_layout& layout = batch.layout;
  return run(device, Offset(layout.utterances) * layout.positions, 10LL * layout.frames,
             WriteOccupancies<Real>{batch, incoming, px, py});
}

}  // namespace wrnnt
