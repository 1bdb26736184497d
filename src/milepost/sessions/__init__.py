"""The border between text and token ids."""

from milepost.sessions.prompts import Prompt, decode_reply, encode_prompts

__all__ = ["Prompt", "decode_reply", "encode_prompts"]
