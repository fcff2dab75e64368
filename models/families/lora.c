/* Low-rank adapters, where PEFT would put them. */
#include <string.h>

#include "models/families/build.h"

bool sbp_lora_names(const char *target, const char *module)
{
    size_t length = strlen(module);
    size_t own = strlen(target);
    return own <= length && strcmp(module + length - own, target) == 0 &&
           (own == length || module[length - own - 1] == '.');
}

bool sbp_lora_adapts(const sbp_lora *lora, const char *module)
{
    for (int t = 0; t < lora->targets.count; t++)
        if (sbp_lora_names(lora->targets.at[t], module))
            return true;
    return lora->rank && !lora->targets.count && (lora->adapts_all || sbp_layer_number_in(module));
}

int sbp_build_low_rank(const sbp_builder *b, const char *type, const char *module, int x, int y,
                       const int weights[2])
{
    const char *down = sbp_build_name(b, module, "lora_A");
    double scale = b->lora->alpha / (double)b->lora->rank;
    x = sbp_build_dropout(b, sbp_build_name(b, module, "lora_dropout"), x, b->lora->dropout);
    x = sbp_build_binary(b, type, down, x, sbp_build_keep_precise(b, weights[0]));
    x = sbp_build_scaled(b, down, x, scale);
    x = sbp_build_binary(b, type, sbp_build_name(b, module, "lora_B"), x,
                         sbp_build_keep_precise(b, weights[1]));
    return sbp_build_binary(b, "add", sbp_build_name(b, module, "adapted"), y, x);
}

int sbp_build_adapter(const sbp_builder *b, const char *module, int x, int y, sbp_dim out,
                      sbp_dim in)
{
    if (!sbp_lora_adapts(b->lora, module))
        return y;
    const sbp_dim rank = {b->lora->rank, SBP_ROLE_NONE};
    int down = sbp_build_parameter(b, sbp_build_name(b, module, "lora_A.weight"), rank, in);
    int up = sbp_build_parameter(b, sbp_build_name(b, module, "lora_B.weight"), out, rank);
    return sbp_build_low_rank(b, "linear", module, x, y, (int[]){down, up});
}

int sbp_build_head_adapter(const sbp_builder *b, const char *module, int x, int y, sbp_dim out,
                           sbp_dim in)
{
    return b->lora->adapts_all ? y : sbp_build_adapter(b, module, x, y, out, in);
}
