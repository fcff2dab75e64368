#include "device/cuda/elementwise.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
