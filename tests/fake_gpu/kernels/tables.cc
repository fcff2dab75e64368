#include "device/cuda/tables.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
