// Tasks over threads, and each thread's reusable memory.
#pragma once
#include <functional>
#include <memory>

#include "api.h"

namespace nt {

// Runs task(0) to task(count - 1) in any order. Returns the C interface's status.
int parallel_for(int threads, Index count, const std::function<void(Index)>& task);

// Runs work(first, last) over [0, count) in ranges of `grain`.
int parallel_ranges(int threads, Index count, Index grain,
                    const std::function<void(Index, Index)>& work);

// Runs `work` on this thread, while the others wait, spinning, for the tasks of its parallel_for
// calls. That suits many short calls. Returns the status of `work`.
int with_threads_at_hand(int threads, const std::function<int()>& work);

// Declared thread_local, it spares every call an allocation and its page faults.
class Scratch {
 public:
  // Aligned to a cache line, uninitialised, and valid until the next call.
  float* floats(Index count);

 private:
  std::unique_ptr<float[]> memory_;
  Index capacity_ = -1;
};

}  // namespace nt
