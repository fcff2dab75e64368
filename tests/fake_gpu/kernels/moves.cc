#include "device/cuda/moves.cu" // NOLINT(bugprone-suspicious-include): compiled for the host
