#include "device/device.h"

/* Makes dimensions d - 1 and d one. */
static void join(sbp_shard *shard, int d)
{
    shard->start[d - 1] *= shard->shape.extent[d];
    shard->shape.extent[d - 1] *= shard->shape.extent[d];
    for (shard->shape.dims--; d < shard->shape.dims; d++) {
        shard->start[d] = shard->start[d + 1];
        shard->shape.extent[d] = shard->shape.extent[d + 1];
    }
}

/* A dimension that the region covers in both shards joins the one outside it. */
sbp_flat_copy sbp_copy_flatten(const sbp_shard *region, const sbp_shard *to, const sbp_shard *from)
{
    sbp_flat_copy flat = {.region = *region, .to = *to, .from = *from};
    for (int d = flat.region.shape.dims - 1; d > 0; d--) {
        int64_t extent = flat.region.shape.extent[d];
        if (extent == flat.to.shape.extent[d] && extent == flat.from.shape.extent[d]) {
            join(&flat.region, d);
            join(&flat.to, d);
            join(&flat.from, d);
        }
    }
    return flat;
}
