// Parallel loops that run a kernel's tasks on XLA's intra-op thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <string>
#include <utility>

#include "buffers.h"
#include "spin_pool.h"

namespace sunformer {

inline constexpr Index kTaskElements = 1 << 14;  // worth waking a thread for

// Uninitialised floats on a cache line's boundary. Null when memory has run out.
using Floats = std::unique_ptr<float, decltype(&std::free)>;

inline Floats Allocate(Index count) {
  const std::size_t bytes = (count * sizeof(float) / 64 + 1) * 64;
  return {static_cast<float*>(std::aligned_alloc(64, bytes)), &std::free};
}

inline ffi::Future Finished() {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetAvailable();
  return future;
}

inline ffi::Future Fail(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

inline ffi::Future OutOfMemory(Index floats) {
  return Fail({ffi::ErrorCode::kResourceExhausted, "sunformer could not allocate " +
                                                       std::to_string(floats * sizeof(float)) +
                                                       " bytes of scratch memory"});
}

inline Index Threads(const ffi::ThreadPool& pool) { return std::max<Index>(pool.num_threads(), 1); }

// Calls run(task, more, scratch) for every task. Threads claim `batch` tasks at a time, in order,
// and `more` says that the next task is in the same batch.
//
// The calling thread works too, and the future counts tasks and not workers. So the call finishes
// even if every thread of the pool is blocked in a collective. While the spinning pool is awake for
// the short jobs of decoding, it does the longer ones between them too.
template <class Run>
ffi::Future RunTasks(ffi::ThreadPool& pool, Index tasks, Index batch, Index scratch_floats,
                     Run run) {
  struct Job {
    Run run;
    Floats scratch;
    ffi::CountDownPromise remaining;
    std::atomic<Index> next = 0;
  };
  if (!tasks) return Finished();
  const Index workers = std::min(Threads(pool), tasks);
  Floats scratch = Allocate(workers * scratch_floats);
  if (!scratch) return OutOfMemory(workers * scratch_floats);
  const std::shared_ptr<Job> job(
      new Job{std::move(run), std::move(scratch), ffi::CountDownPromise(tasks)});
  ffi::Future future(job->remaining);

  const auto work = [=](Index worker) {
    Index finished = 0;
    for (Index task; (task = job->next.fetch_add(batch)) < tasks;) {
      for (const Index end = std::min(task + batch, tasks); task < end; ++task, ++finished) {
        job->run(task, task + 1 < end, job->scratch.get() + worker * scratch_floats);
      }
    }
    if (finished) job->remaining.CountDown(finished);
  };
  if (SpinPool::IsAwake()) {
    SpinPool::Run(pool, workers, work);
    return future;
  }
  for (Index worker = 1; worker < workers; ++worker) pool.Schedule([=] { work(worker); });
  work(0);
  return future;
}

// Runs a job of microseconds on the spinning pool. Calls start(scratch) once on each thread, and
// then run(task, scratch). A thread takes its own range of the tasks in order, so that what it
// reads is one stream, and then steals work from the others.
template <class Start, class Run>
ffi::Future RunOnSpinPool(ffi::ThreadPool& pool, Index workers, Index tasks, Index scratch_floats,
                          Start start, Run run) {
  struct alignas(64) Range {
    std::atomic<Index> taken = 0;
  };
  workers = std::clamp<Index>(workers, 1, std::min(Threads(pool), std::max<Index>(tasks, 1)));
  const Floats scratch = Allocate(workers * scratch_floats);
  if (!scratch) return OutOfMemory(workers * scratch_floats);
  std::vector<Range> ranges(workers);
  SpinPool::Run(pool, workers, [&](Index worker) {
    float* const thread_scratch = scratch.get() + worker * scratch_floats;
    start(thread_scratch);
    for (Index turn = worker; turn < worker + workers; ++turn) {
      const Index owner = turn % workers, first = CeilDiv(owner * tasks, workers);
      const Index end = CeilDiv((owner + 1) * tasks, workers);
      for (Index task; (task = first + ranges[owner].taken++) < end;) run(task, thread_scratch);
    }
  });
  return Finished();
}

// Calls run(first, end, scratch) on ranges of `piece`.
template <class Run>
ffi::Future RunRanges(ffi::ThreadPool& pool, Index size, Index piece, Index scratch_floats,
                      Run run) {
  const Index tasks = CeilDiv(size, piece);
  return RunTasks(pool, tasks, CeilDiv(tasks, 8 * Threads(pool)), scratch_floats,
                  [=](Index task, bool, float* scratch) {
                    run(task * piece, std::min((task + 1) * piece, size), scratch);
                  });
}

}  // namespace sunformer
