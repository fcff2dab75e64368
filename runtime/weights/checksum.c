#include "runtime/weights/checksum.h"

#include "libsbp/base/random.h"
#include "libsbp/base/vector.h"
#include "libsbp/number.h"

enum { BLOCK = 1 << 16 }; /* elements that share the 64-bit factor of their weights */

/* The sum of each value's bits times 2i + 1, with i from `first` on. As in Fletcher's checksum,
 * sums of running sums take the place of the products, which would take three times as long. */
SBP_VECTORISED static uint64_t weigh(const float *values, uint64_t first, uint64_t count)
{
    enum { LANES = 32 };
    uint64_t running[LANES] = {0};
    uint64_t summed[LANES] = {0};
    uint64_t rows = count / LANES;
    for (uint64_t row = 0; row < rows; row++)
        for (uint64_t lane = 0; lane < LANES; lane++) {
            running[lane] += sbp_bits_of_float(values[row * LANES + lane]);
            summed[lane] += running[lane];
        }
    uint64_t sum = 0;
    for (uint64_t lane = 0; lane < LANES; lane++)
        sum += (2 * (first + rows * LANES + lane) + 1) * running[lane] - summed[lane] * 2 * LANES;
    for (uint64_t i = rows * LANES; i < count; i++)
        sum += (2 * (first + i) + 1) * sbp_bits_of_float(values[i]);
    return sum;
}

uint64_t sbp_checksum_run(const float *values, int64_t first, int64_t count)
{
    uint64_t sum = 0;
    for (int64_t done = 0, length = 0; done < count; done += length) {
        int64_t at = first + done;
        length = sbp_min(count - done, BLOCK - at % BLOCK);
        sum += weigh(values + done, (uint64_t)(at % BLOCK), (uint64_t)length) *
               (sbp_random(0, (uint64_t)(at / BLOCK)) | 1);
    }
    return sum;
}

void sbp_reading_take(float *out, sbp_reading *reading, int64_t first, int64_t count)
{
    sbp_stored_read(out, reading->stored, first, count);
    reading->checksum += sbp_checksum_run(out, first, count);
    reading->elements += (uint64_t)count;
}

uint64_t sbp_checksum_stored(const sbp_stored *stored, const sbp_comm *comm)
{
    float values[4096];
    int64_t count = sbp_shape_elements(&stored->shape);
    sbp_reading all = {.stored = stored};
    for (int64_t first = 0; first < count; first += SBP_COUNT(values)) {
        sbp_comm_beat(comm);
        sbp_reading_take(values, &all, first, sbp_min(SBP_COUNT(values), count - first));
    }
    return all.checksum;
}

void sbp_readings_expect(sbp_readings *readings, const sbp_safetensors *file, sbp_arena *scratch,
                         const sbp_training_state *state)
{
    sbp_map recorded = {.arena = scratch};
    for (sbp_tensor_checksum *t = state->tensors.at; t < SBP_END(state->tensors); t++)
        *sbp_name_slot(&recorded, t->name) = &t->checksum;
    for (sbp_reading *r = readings->at; r < SBP_END(*readings); r++)
        if (r->stored == sbp_safetensors_find(file, r->stored->name))
            r->recorded = sbp_name_find(&recorded, r->stored->name);
}

/* The sums do not say who read something else, so each rank looks at all of the tensor. */
static sbp_status blame(bool *is_damaged, sbp_comm *comm, const sbp_stored *stored,
                        uint64_t expected, sbp_error *err)
{
    int differs = sbp_checksum_stored(stored, comm) != expected;
    sbp_status status = SBP_OK;
    if (differs && comm->rank == 0)
        status = SBP_BAD_INPUT(err, "%s is damaged: %s does not match its checksum", stored->path,
                               stored->name);
    else if (differs)
        status = SBP_BAD_INPUT(
            err, "its %s differs from rank 0's, in %s; copy the same files to every machine",
            stored->path, stored->name);
    SBP_TRY(sbp_comm_broadcast(comm, &differs, sizeof differs, err));
    *is_damaged = differs;
    SBP_TRY(sbp_comm_agree(comm, status, err));
    return SBP_BAD_INPUT(err, "%s changed while the ranks were reading %s; start again",
                         stored->path, stored->name);
}

sbp_status sbp_readings_verify(bool *is_damaged, sbp_comm *comm, sbp_readings *readings,
                               sbp_error *err)
{
    int first_count = readings->count;
    *is_damaged = false;
    SBP_TRY(sbp_comm_broadcast(comm, &first_count, sizeof first_count, err));
    sbp_status status = SBP_OK;
    if (readings->count != first_count)
        status = SBP_BAD_INPUT(err, "it finds other weights than rank 0, or only one of them finds "
                                    "any; copy the same files to every machine");
    SBP_TRY(sbp_comm_agree(comm, status, err));
    for (sbp_reading *r = readings->at; r < SBP_END(*readings); r++) {
        r->whole = r->checksum;
        if (comm->ranks == 1 && !r->recorded)
            continue;
        enum { READ, ELEMENTS, EXPECTED };
        uint64_t sums[] = {[READ] = r->checksum, [ELEMENTS] = r->elements, [EXPECTED] = 0};
        if (comm->rank == 0)
            sums[EXPECTED] = r->recorded ? *r->recorded : sbp_checksum_stored(r->stored, comm);
        SBP_TRY(sbp_mpi_reduce(sums, SBP_COUNT(sums), MPI_UINT64_T, MPI_SUM, comm->world,
                               "comparing the weights", err));
        sbp_comm_beat(comm);
        r->whole = sums[EXPECTED];
        uint64_t copies = sums[ELEMENTS] / (uint64_t)sbp_shape_elements(&r->stored->shape);
        if (sums[READ] != copies * sums[EXPECTED])
            return blame(is_damaged, comm, r->stored, sums[EXPECTED], err);
    }
    return SBP_OK;
}
