"""Runs a stage's instructions, which are those that the library has priced."""
