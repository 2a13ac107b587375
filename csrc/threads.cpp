#include "threads.h"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

#if defined(_M_X64) && !defined(__GNUC__)
#include <intrin.h>
#endif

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

// Runs work(argument) on this thread and on as many of the others as can be had.
void fork_and_join(void (*work)(void*), void* argument, int threads, Index useful) {
  // Always the whole team: OpenMP ends and restarts threads when its size changes.
#if defined(_WIN32)
  if (borrowed_team) return borrowed_team(true, 1, work, argument);  // of the size that torch has set
#else
  if (borrowed_team) return borrowed_team(work, argument, threads, 0);
#endif
  // For a torch with no OpenMP team to lend. These threads end with the call.
  std::vector<std::thread> helpers;
  try {
    for (Index i = 1; i < std::min<Index>(threads, useful); ++i) helpers.emplace_back(work, argument);
  } catch (const std::exception&) {
  }
  work(argument);
  for (std::thread& helper : helpers) helper.join();
}

// After a while it gives way, since the thread that it waits for may need this core.
void relax(int& spins) {
  if (++spins > 1000) return std::this_thread::yield();
#if defined(__x86_64__) && defined(__GNUC__)
  __builtin_ia32_pause();
#elif defined(_M_X64)
  _mm_pause();
#endif
}

struct Crew {
  const std::function<int()>& work;
  const std::thread::id leader = std::this_thread::get_id();
  int status = 1;
  // A thread reads `task` and `count` only once it has claimed a task, so they cannot change then.
  alignas(64) std::atomic<Index> unclaimed{0};
  const std::function<void(Index)>* task = nullptr;
  Index count = 0;
  std::atomic<bool> failed{false}, dismissed{false};
  alignas(64) std::atomic<Index> done{0};

  bool run_a_task() {
    Index left = unclaimed.load(std::memory_order_relaxed);
    do {
      if (left == 0) return false;
    } while (!unclaimed.compare_exchange_weak(left, left - 1, std::memory_order_acquire));
    try {
      (*task)(count - left);
    } catch (const std::exception&) {
      failed = true;
    }
    done.fetch_add(1, std::memory_order_release);
    return true;
  }

  int run_all(Index tasks, const std::function<void(Index)>& each) {
    const Index goal = done.load(std::memory_order_relaxed) + tasks;
    task = &each;
    count = tasks;
    unclaimed.store(tasks, std::memory_order_release);
    while (run_a_task()) continue;
    for (int spins = 0; done.load(std::memory_order_acquire) != goal;) relax(spins);
    return failed;
  }
};

thread_local Crew* own_crew = nullptr;

void serve_in_crew(void* argument) {
  Crew& crew = *static_cast<Crew*>(argument);
  if (std::this_thread::get_id() != crew.leader) {
    for (int spins = 0; !crew.dismissed; relax(spins)) {
      while (crew.run_a_task()) spins = 0;
    }
    return;
  }
  own_crew = &crew;
  try {
    crew.status = crew.work();
  } catch (const std::exception&) {
  }
  own_crew = nullptr;
  crew.dismissed = true;
}

}  // namespace

int parallel_for(int threads, Index count, const std::function<void(Index)>& task) {
  Queue queue{task, count};
  if (threads <= 1 || count <= 1) {
    drain(&queue);
  } else if (own_crew) {
    return own_crew->run_all(count, task);
  } else {
    fork_and_join(drain, &queue, threads, count);
  }
  return queue.failed;
}

int with_threads_at_hand(int threads, const std::function<int()>& work) {
  Crew crew{work};
  fork_and_join(serve_in_crew, &crew, threads, threads);
  return crew.status;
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
