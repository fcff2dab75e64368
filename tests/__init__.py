"""Run one file from the root with: python3 -m unittest tests/runtime/test_train.py"""
