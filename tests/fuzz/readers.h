/* The functions by which libFuzzer and its target call each other. */
#ifndef SBP_TESTS_FUZZ_READERS_H
#define SBP_TESTS_FUZZ_READERS_H

#include <stddef.h>
#include <stdint.h>

/* NOLINTBEGIN(readability-identifier-naming): libFuzzer gives these names */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);
size_t LLVMFuzzerCustomMutator(uint8_t *data, size_t size, size_t room, unsigned seed);
size_t LLVMFuzzerMutate(uint8_t *data, size_t size, size_t room);
/* NOLINTEND(readability-identifier-naming) */

#endif
