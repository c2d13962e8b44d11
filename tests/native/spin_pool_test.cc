// Two threads submit jobs to the spinning pool at once. sanitize.sh runs this under
// ThreadSanitizer.
//
// Jobs read and write plain memory, and the test's own atomics are relaxed. So only the pool orders
// a worker's accesses after its caller's, and the caller's after the worker's.
#include "spin_pool.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <vector>

namespace {

using namespace std::chrono_literals;
using sunformer::Index;
using sunformer::SpinPool;

constexpr Index kWorkers = 3, kTasks = 8;
constexpr Index kEnoughJobs = 200;  // that workers joined, for each caller
constexpr auto kRelaxed = std::memory_order_relaxed;

void Check(bool condition, const char* fault) {
  if (condition) return;
  std::fprintf(stderr, "spin_pool_test: %s\n", fault);
  std::_Exit(1);
}

// Takes the place of XLA's pool, with a new thread for each function.
class ThreadPool {
 public:
  ~ThreadPool() {
    for (std::thread& thread : threads_) thread.join();
  }

  void Schedule(void (*function)()) {
    const std::lock_guard guard(mutex_);
    threads_.emplace_back(function);
  }

 private:
  std::mutex mutex_;
  std::vector<std::thread> threads_;
};

std::atomic<Index> callers_in_a_job, overlapping_jobs, satisfied_callers;

// Runs one job, checks its results, and returns whether a worker joined it.
bool RunJob(ThreadPool& pool, Index input) {
  std::vector<Index> outputs(kTasks), calls(kWorkers);
  std::atomic<Index> next = 0;
  SpinPool::Run(pool, kWorkers, [&](Index worker) {
    Check(worker < kWorkers, "a job got more workers than it asked for");
    ++calls[worker];
    if (worker == 0 && callers_in_a_job.fetch_add(1, kRelaxed)) {
      overlapping_jobs.fetch_add(1, kRelaxed);
    }
    for (Index task; (task = next.fetch_add(1, kRelaxed)) < kTasks;) {
      std::this_thread::sleep_for(10us);  // lets the others in, even on one core
      outputs[task] += input + task;
    }
    if (worker == 0) callers_in_a_job.fetch_sub(1, kRelaxed);
  });
  for (Index task = 0; task < kTasks; ++task) {
    Check(outputs[task] == input + task, "a task did not run exactly once before Run returned");
  }
  for (const Index count : calls) Check(count <= 1, "two threads got the same worker index");
  return calls[1];
}

// Submits jobs until workers have joined enough of both callers', and enough have overlapped.
void SubmitJobs(ThreadPool& pool) {
  const auto deadline = std::chrono::steady_clock::now() + 120s;
  Index joined_jobs = 0;
  for (Index job = 1;
       satisfied_callers.load(kRelaxed) < 2 || overlapping_jobs.load(kRelaxed) < kEnoughJobs;
       ++job) {
    Check(std::chrono::steady_clock::now() < deadline, "too few jobs were joined or overlapped");
    if (RunJob(pool, job) && ++joined_jobs == kEnoughJobs) satisfied_callers.fetch_add(1, kRelaxed);
    if (job % 16 == 0) std::this_thread::sleep_for(2ms);  // the other caller's turn for the pool
  }
}

}  // namespace

int main() {
  {
    ThreadPool pool;
    std::thread other([&] { SubmitJobs(pool); });
    SubmitJobs(pool);
    other.join();
  }
  Check(!SpinPool::IsAwake(), "the pool counts a worker that has left");
  std::puts("spin_pool_test: passed");
}
