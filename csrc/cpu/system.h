// What the CPU back end asks of the operating system.
#pragma once

namespace wrnnt {

// Calls work(shared) on this thread and on up to `threads` - 1 more, and waits for them all. If a
// thread cannot start, the others must do its share.
void run_on_threads(int threads, void* (*work)(void*), void* shared);

// A large array is newly mapped, and its page faults at 4 KiB take several times as long as
// computing it. This is only a hint to the kernel.
void prefer_huge_pages(void* memory, long long bytes);

}  // namespace wrnnt
