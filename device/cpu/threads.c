/* One rank's threads are OpenMP's. */
#include <omp.h>
#include <unistd.h>

#include "device/cpu/cpu.h"

/* OpenMP starts from the cores that the rank is bound to, or from OMP_NUM_THREADS. */
void sbp_cpu_share_cores(int ranks_on_this_machine)
{
    int64_t share = sysconf(_SC_NPROCESSORS_ONLN) / ranks_on_this_machine;
    int threads = (int)sbp_max(1, sbp_min(share, omp_get_max_threads()));
    omp_set_num_threads(threads);
}

int sbp_cpu_threads_for(int64_t work)
{
    enum { LEAST_EACH = 1 << 14 }; /* about what waking a thread costs */
    return omp_in_parallel() ? 1
                             : (int)sbp_max(1, sbp_min(omp_get_max_threads(), work / LEAST_EACH));
}

void sbp_cpu_spread(int64_t parts, int64_t work, void (*run)(const void *, int64_t),
                    const void *context)
{
    SBP_EACH(part, parts, work, run(context, part));
}
