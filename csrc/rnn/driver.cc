#include "rnn/driver.h"

#include "kernels/flush_subnormals.h"
#include "rnn/packed_cells.h"
#include "rnn/small_cells.h"
#include "rnn/worker.h"

namespace ort_recurrent {
namespace {

// Scratch is one slot for each worker, with room for a job and for the worker's own arrays. A team
// shares the job in its first member's slot.
template <class T>
size_t SlotBytes(const Sequence<T>& sequence, const Schedule& plan) {
  if constexpr (std::is_same_v<T, float>) {
    if (plan.packs_cells) return PackedCellsScratchBytes(sequence);
  }
  if (plan.has_small_cells) return kSmallCellsScratchBytes;
  Carver carver;
  const Job<T> job(sequence, plan, carver);
  const Worker<T> worker(job, plan, carver);
  return carver.used();
}

template <class T>
struct Call {
  const Sequence<T>& sequence;
  const Schedule& plan;
  std::byte* scratch;
  size_t slot_bytes;
  std::atomic<size_t> next_job;

  // A worker starts with the job of its own number, so that from call to call a direction's
  // weights stay with one core.
  void RunWholeJobs(size_t slot) {
    if constexpr (std::is_same_v<T, float>) {
      if (plan.has_small_cells) {
        const size_t begin = sequence.rows * slot / plan.workers,
                     end = sequence.rows * (slot + 1) / plan.workers;
        std::byte* const own = scratch + slot * slot_bytes;
        return plan.packs_cells ? RunPackedCells({&sequence, 1}, begin, end, own)
                                : RunSmallCells(sequence, begin, end, own);
      }
    }
    Carver carver(scratch + slot * slot_bytes);
    Job<T> job(sequence, plan, carver);
    Worker<T> worker(job, plan, carver);
    const size_t jobs = sequence.spec.directions * plan.groups;
    for (size_t index = slot; index < jobs; index = plan.workers == 1 ? index + 1 : next_job++) {
      job.Select(index, plan);
      job.Begin(plan);
      worker.Run(0);
      job.End();
    }
  }

  Job<T> TeamJob(size_t index) const {
    Carver carver(scratch + index * plan.team * slot_bytes);
    Job<T> job(sequence, plan, carver);
    job.Select(index, plan);
    return job;
  }

  void JoinTeam(size_t slot) {
    const Job<T> job = TeamJob(slot / plan.team);
    Carver carver(scratch + slot * slot_bytes);
    const Job<T> unused(sequence, plan, carver);
    Worker<T>(job, plan, carver).Run(slot % plan.team);
  }
};

}  // namespace

template <class T>
size_t ScratchBytes(const Sequence<T>& sequence, const Schedule& plan) {
  return CheckedProduct(SlotBytes(sequence, plan), plan.workers);
}

template <class T>
void RunSequence(const Sequence<T>& sequence, const Schedule& plan, std::byte* scratch,
                 ThreadPool* pool, PoolSize* pool_size) {
  const kernels::FlushSubnormals flush;
  Call<T> call{sequence, plan, scratch, plan.workers > 1 ? SlotBytes(sequence, plan) : 0,
               plan.workers};
  if (!pool || plan.wanted == 1) return call.RunWholeJobs(0);
  const size_t teams = plan.team > 1 ? plan.workers / plan.team : 0;
  for (size_t index = 0; index < teams; ++index) call.TeamJob(index).Begin(plan);
  pool_size->Run(
      *pool, plan.workers, plan.wanted,
      [](void* context, size_t slot) {
        const kernels::FlushSubnormals flush_on_worker;
        Call<T>& c = *static_cast<Call<T>*>(context);
        c.plan.team > 1 ? c.JoinTeam(slot) : c.RunWholeJobs(slot);
      },
      &call);
  for (size_t index = 0; index < teams; ++index) call.TeamJob(index).End();
}

template size_t ScratchBytes(const Sequence<float>&, const Schedule&);
template size_t ScratchBytes(const Sequence<double>&, const Schedule&);
template void RunSequence(const Sequence<float>&, const Schedule&, std::byte*, ThreadPool*,
                          PoolSize*);
template void RunSequence(const Sequence<double>&, const Schedule&, std::byte*, ThreadPool*,
                          PoolSize*);

}  // namespace ort_recurrent
