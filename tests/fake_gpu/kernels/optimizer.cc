#include "device/cuda/optimizer.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
