#include "device/cuda/norms.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
