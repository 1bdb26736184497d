"""The border between text and token ids."""

from milepost.sessions.prompts import Prompt, encode_prompts

__all__ = ["Prompt", "encode_prompts"]
