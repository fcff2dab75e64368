#!/usr/bin/env bash
# mpirun for one machine: it also works as root, and with more ranks than cores.
set -euo pipefail
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
export OMPI_MCA_rmaps_base_oversubscribe=1                  # Open MPI 4
export PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe # Open MPI 5
# Ranks that spin while they wait make a collective hundreds of times slower when they share cores.
export OMPI_MCA_mpi_yield_when_idle=1
exec mpirun --bind-to none "$@"
