#include "device/cuda/attention.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
