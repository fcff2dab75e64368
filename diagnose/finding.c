#include "diagnose/finding.h"

void sbp_findings_free(sbp_findings *findings)
{
    if (findings)
        sbp_arena_free(findings->arena);
}

int sbp_findings_count(const sbp_findings *findings)
{
    return findings->list.count;
}

sbp_verdict sbp_findings_verdict(const sbp_findings *findings, int index)
{
    return index >= 0 && index < findings->list.count ? findings->list.at[index].verdict
                                                      : SBP_VERDICT_UNKNOWN;
}
