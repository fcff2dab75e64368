#include "device/cuda/broadcast.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
