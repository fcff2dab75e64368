/* What the solver found, for people and as JSON. */
#include "formats/file.h"
#include "formats/json/write.h"
#include "planner/solver/problem.h"

static sbp_total total_of(sbp_wide wide)
{
    return (sbp_total)(wide.high & INT64_MAX) << 64 | wide.low;
}

static sbp_text gap_text(const sbp_answer *answer)
{
    sbp_total cost = total_of(answer->cost);
    sbp_total bound = total_of(answer->lower_bound);
    if (bound >= cost)
        return (sbp_text){"0%: proved optimal"};
    int thousandths = (int)(((cost - bound) * 100000 + cost - 1) / cost); /* of a percent */
    return sbp_text_of("%s%d.%03d%%", thousandths == 1 ? "under " : "", thousandths / 1000,
                       thousandths % 1000);
}

static void write_text(FILE *out, const sbp_answer *answer)
{
    const sbp_text cost = sbp_total_text(total_of(answer->cost), true);
    const sbp_text bound = sbp_total_text(total_of(answer->lower_bound), true);
    const sbp_text time = sbp_duration_text(answer->seconds * 1e9);
    if (!answer->found)
        fprintf(out, "after %s: nothing feasible yet, bound %s\n", time.text, bound.text);
    else if (!answer->choices)
        fprintf(out, "after %s: cost %s, bound %s, gap %s\n", time.text, cost.text, bound.text,
                gap_text(answer).text);
    else
        fprintf(out,
                "Cost     %s\nBound    %s\nGap      %s\nUsage    %s at its peak\nTime     %s\n",
                cost.text, bound.text, gap_text(answer).text,
                sbp_count_text(answer->peak_usage).text, time.text);
}

static void write_json(FILE *out, const sbp_answer *answer)
{
    sbp_json json = {.file = out, .broken_depth = 1};
    sbp_json_open(&json, NULL, '{');
    sbp_json_word(&json, "cost",
                  answer->found ? sbp_total_text(total_of(answer->cost), false).text : "null");
    sbp_json_word(&json, "lower_bound", sbp_total_text(total_of(answer->lower_bound), false).text);
    sbp_json_seconds(&json, "solve_seconds", (int64_t)(answer->seconds * 1e9));
    if (answer->choices) {
        sbp_json_integer(&json, "peak_usage", answer->peak_usage);
        sbp_json_open(&json, "choices", '[');
        for (int u = 0; u < answer->nodes; u++)
            sbp_json_integer(&json, NULL, answer->choices[u]);
        sbp_json_close(&json, ']');
    }
    sbp_json_close(&json, '}');
}

sbp_status sbp_answer_write(FILE *out, const sbp_answer *answer, sbp_format format, sbp_error *err)
{
    SBP_TRY(sbp_enum_check(format, SBP_FORMAT_JSON, "format", err));
    (format == SBP_FORMAT_JSON ? write_json : write_text)(out, answer);
    return sbp_file_finish(out, err);
}
