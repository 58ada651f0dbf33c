// A stack of its own, which a thread can leave and come back to.
#pragma once

#include <stdlib.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <ucontext.h>
#endif

namespace emulator {

constexpr size_t kStackBytes = 256 << 10;

// `resume` runs the fiber until it calls `suspend`. The first time, it starts `body`, which must
// never return. A thread may resume fibers only while it holds a FiberHost.
#ifdef _WIN32
struct FiberHost {
  FiberHost() { ConvertThreadToFiber(nullptr); }
  ~FiberHost() { ConvertFiberToThread(); }
};

class Fiber {
 public:
  template <void (*body)()>
  void resume() {
    if (!self_) {
      self_ = CreateFiberEx(0, kStackBytes, 0, [](void*) { body(); }, nullptr);
    }
    caller_ = GetCurrentFiber();
    SwitchToFiber(self_);
  }

  void suspend() { SwitchToFiber(caller_); }

 private:
  void* self_;
  void* caller_;
};
#else
struct FiberHost {};

// Unlike swapcontext, these switches make no system call.
class Fiber {
 public:
  template <void (*body)()>
  [[gnu::noinline]] void resume() {
    if (__builtin_setjmp(caller_)) return;
    if (started_) jump(self_);
    started_ = true;
    start(body);
  }

  [[gnu::noinline]] void suspend() {
    if (!__builtin_setjmp(self_)) jump(caller_);
  }

 private:
  [[gnu::noinline]] static void jump(void** to) { __builtin_longjmp(to, 1); }

  [[gnu::noinline]] static void start(void (*body)()) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = malloc(kStackBytes);
    context.uc_stack.ss_size = kStackBytes;
    makecontext(&context, body, 0);
    setcontext(&context);
  }

  void* self_[5];
  void* caller_[5];
  bool started_;
};
#endif

}  // namespace emulator
