#include "device/cuda/loss.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
