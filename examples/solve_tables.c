/* Hands the solver tables of its own: two ops, each whole or split, that cannot both be whole. */
#include <inttypes.h>
#include <sbp/solve.h>

int main(void)
{
    const sbp_node ops[] = {{.choices = 2,
                             .cost = (int64_t[]){10, 14},
                             .usage = (int64_t[]){8, 4},
                             .begin = 0,
                             .end = 2},
                            {.choices = 2,
                             .cost = (int64_t[]){20, 35},
                             .usage = (int64_t[]){6, 3},
                             .begin = 1,
                             .end = 3}};
    const int64_t reshard[] = {0, SBP_FORBIDDEN, 3, 0};

    sbp_problem *problem = NULL;
    sbp_answer *answer = NULL;
    sbp_solve_options options = SBP_SOLVE_OPTIONS_INIT;
    options.seconds = 10;
    sbp_error err;
    sbp_status status = sbp_problem_create(&problem, 12, &err);
    for (int i = 0; i < 2 && status == SBP_OK; i++)
        status = sbp_problem_add_node(problem, &ops[i], &err);
    if (status == SBP_OK)
        status = sbp_problem_add_edge(problem, 0, 1, reshard, &err);
    if (status == SBP_OK)
        status = sbp_problem_solve(&answer, problem, &options, &err);
    if (status == SBP_OK)
        printf("choices %d %d, cost %" PRIu64 "\n", answer->choices[0], answer->choices[1],
               answer->cost.low);
    else
        fprintf(stderr, "%s\n", err.message);
    sbp_answer_free(answer);
    sbp_problem_free(problem);
    return status != SBP_OK;
}
