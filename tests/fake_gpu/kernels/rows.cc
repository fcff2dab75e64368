#include "device/cuda/rows.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
