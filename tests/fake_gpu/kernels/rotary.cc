#include "device/cuda/rotary.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
