#include "device/cuda/router.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
