#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace nt {
namespace {

ForkJoin borrowed_team = nullptr;

struct Queue {
  const std::function<void(Index)>& task;
  Index count;
  std::atomic<Index> next{0};
  std::atomic<bool> failed{false};
};

void drain(void* argument) {
  Queue& queue = *static_cast<Queue*>(argument);
  try {
    for (Index i = queue.next++; i < queue.count; i = queue.next++) queue.task(i);
  } catch (const std::exception&) {
    queue.failed = true;
  }
}

// For a torch with no OpenMP team to lend. These threads end with the call, so they never spin.
void drain_on_new_threads(Queue& queue, Index threads) {
  std::vector<std::thread> helpers;
  try {
    for (Index i = 1; i < threads; ++i) helpers.emplace_back(drain, &queue);
  } catch (const std::exception&) {
    queue.failed = true;
  }
  drain(&queue);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace

int parallel_for(int threads, Index count, const std::function<void(Index)>& task) {
  Queue queue{task, count};
  if (threads <= 1 || count <= 1) {
    drain(&queue);
  } else if (borrowed_team) {
    // Always the whole team: OpenMP ends and restarts threads when its size changes.
    borrowed_team(drain, &queue, threads, 0);
  } else {
    drain_on_new_threads(queue, std::min<Index>(threads, count));
  }
  return queue.failed;
}

int parallel_ranges(int threads, Index count, Index grain,
                    const std::function<void(Index, Index)>& work) {
  grain = std::max<Index>(grain, 1);
  return parallel_for(threads, (count + grain - 1) / grain,
                      [&](Index i) { work(i * grain, std::min(count, (i + 1) * grain)); });
}

float* Scratch::floats(Index count) {
  constexpr uintptr_t line = 64;
  if (count > capacity_) {
    memory_.reset(new float[count + line / sizeof(float)]);
    capacity_ = count;
  }
  return reinterpret_cast<float*>((reinterpret_cast<uintptr_t>(memory_.get()) + line - 1) & ~(line - 1));
}

}  // namespace nt

void nt_use_team(nt::ForkJoin fork_join) { nt::borrowed_team = fork_join; }
