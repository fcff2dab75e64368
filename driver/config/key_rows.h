/* What the tables of keys are written with. */
#ifndef SBP_DRIVER_CONFIG_KEY_ROWS_H
#define SBP_DRIVER_CONFIG_KEY_ROWS_H

#include "driver/config/keys.h"

#define LIST(...) ((const char *const[]){__VA_ARGS__, NULL})
#define INTEGER(low, high) .type = SBP_KEY_INTEGER, .least = (low), .most = (high)
#define QUANTITY(unit, low, high)                                                                  \
    .type = SBP_KEY_QUANTITY, .dimension = (unit), .least = (low), .most = (high)
#define NUMBER(low, high) QUANTITY(SBP_IN_NUMBER, low, high)
#define CHOICE(...) .type = SBP_KEY_CHOICE, .choices = LIST(__VA_ARGS__)
#define EXTENT INTEGER(1, 1 << 30)
#define BOOL .type = SBP_KEY_BOOL
#define LAYERS INTEGER(1, 4096)

extern const sbp_key sbp_model_keys[];
extern const int sbp_model_key_count;

#endif
