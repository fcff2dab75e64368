#include "device/cuda/gated.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
