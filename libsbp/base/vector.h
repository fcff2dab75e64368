/* Compiles a function for several instruction sets and picks one at load time, so that one binary
 * is fast on new processors and runs on old ones. */
#ifndef SBP_LIBSBP_BASE_VECTOR_H
#define SBP_LIBSBP_BASE_VECTOR_H

#include <stdint.h> /* tells which C library this is */

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define SBP_VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define SBP_VECTORISED
#endif

#endif
