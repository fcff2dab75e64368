/* What a line says of the run's health, apart from any message in it. */
#ifndef SBP_DIAGNOSE_LOGS_TONE_H
#define SBP_DIAGNOSE_LOGS_TONE_H

#include <stdbool.h>

enum { SBP_LOG_LONGEST_PREFIX = 200, SBP_PROGRESS_COUNTERS = 6 };

/* The level that stands in `line` before `at`. A scheduler may wrap a job's whole output in
 * "INFO", so that says less than a warning. */
typedef enum { SBP_LEVEL_UNSAID, SBP_LEVEL_INFO, SBP_LEVEL_WARNING } sbp_log_level;
sbp_log_level sbp_level_before(const char *line, const char *at);

/* Whether what follows "error:" is a measurement: "0.05", "tensor(1e-7)", "nan". */
bool sbp_is_metric(const char *text);

/* Whether a run goes on. All zero is the start. */
typedef struct {
    struct {
        char last[24];
        int values;
    } counters[SBP_PROGRESS_COUNTERS];
    int beats;
    bool is_enough;
} sbp_log_progress;

void sbp_log_read_progress(sbp_log_progress *progress, const char *line);

#endif
