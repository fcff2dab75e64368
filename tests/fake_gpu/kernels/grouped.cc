#include "device/cuda/grouped.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
