/* What every kind of tokenizer gives. */
#ifndef SBP_RUNTIME_TOKENIZER_IDS_H
#define SBP_RUNTIME_TOKENIZER_IDS_H

#include <stdint.h>

#include "libsbp/base/arena.h"

typedef SBP_LIST(int32_t) sbp_ids;

/* Unknown letters in a row make one id, or none, so the letters are counted too. */
typedef struct {
    int64_t ids, unknown_ids, letters, lost_letters;
} sbp_unknown_count;

#endif
