"""Runs a plan in PyTorch."""

from ._apply import apply, whole_state_dict

__all__ = ["apply", "whole_state_dict"]
