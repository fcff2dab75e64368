"""Shards a Hugging Face PyTorch model by a plan, with DTensor."""

from ._apply import apply

__all__ = ["apply"]
