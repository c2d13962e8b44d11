// A spinning thread pool: threads borrowed from XLA's pool, which stay awake between short jobs.
//
// A matmul in decoding takes tens of microseconds, and so does waking a thread. So a worker that
// has finished a job spins for kSpinTime, in case another follows. A job never waits for a worker
// that has not joined it. `pool` is anything with Schedule(function).
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

#include "kernels.h"

namespace sunformer {

class SpinPool {
 public:
  static bool IsAwake() { return awake_.load(std::memory_order_relaxed); }

  // Schedules workers until there are `workers` of them, counting the caller.
  template <class ThreadPool>
  static void Wake(ThreadPool& pool, Index workers) {
    for (Index awake = awake_; awake + 1 < workers;) {
      if (!awake_.compare_exchange_weak(awake, awake + 1)) continue;
      pool.Schedule([] { WorkerLoop(); });
      ++awake;
    }
  }

  // Calls work(0), and work(worker) on each worker that joins before that returns. Then it waits
  // for those. If the pool has another caller's job, this caller works alone.
  template <class ThreadPool, class Work>
  static void Run(ThreadPool& pool, Index workers, const Work& work) {
    Job job = {&work, [](const void* w, Index n) { (*static_cast<const Work*>(w))(n); }, workers};
    if (workers < 2 || busy_.test_and_set()) return work(0);
    job_ = &job;
    ++posted_;
    Wake(pool, workers);
    work(0);
    job_ = nullptr;
    for (Index spins = 0; active_;) Pause(++spins);
    busy_.clear();
  }

 private:
  static constexpr std::chrono::microseconds kSpinTime{300};

  struct Job {
    const void* work;
    void (*call)(const void* work, Index worker);
    Index workers;
    std::atomic<Index> joined = 1;
  };

  static void WorkerLoop() {
    for (Index seen = -1; WaitForJob(seen);) {
      seen = posted_;
      ++active_;
      if (Job* job = job_) {
        if (const Index worker = job->joined++; worker < job->workers) job->call(job->work, worker);
      }
      --active_;
    }
    --awake_;
  }

  static bool WaitForJob(Index seen) {
    const auto end = std::chrono::steady_clock::now() + kSpinTime;
    for (Index spins = 1; posted_ == seen; Pause(spins++)) {
      if (spins % 64 == 0 && std::chrono::steady_clock::now() > end) return false;
    }
    return true;
  }

  // Spins once. Now and then it yields, in case the thread that it waits for needs this core.
  static void Pause(Index spins) {
    if (spins % 256 == 0) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#endif
  }

  static inline std::atomic<Job*> job_;
  static inline std::atomic<Index> posted_, active_, awake_;
  static inline std::atomic_flag busy_;
};

}  // namespace sunformer
