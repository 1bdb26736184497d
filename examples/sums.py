"""The quick start's task. Run this file to write its questions again."""

import json
import re
from pathlib import Path


def reward(episode):
    """1 when the reply ends by itself and its last number is right."""
    numbers = re.findall(r"\d+", episode.text)
    return float(episode.finish == "stop" and numbers[-1:] == [episode.label])


def write_questions(folder):
    # Every fourth pair is held out, in both of its orders, so that none is trained on as its mirror image.
    pairs = [(a, b) for a in range(1, 21) for b in range(a, 21)]
    held_out, trained = pairs[::-4], [pair for pair in pairs if pair not in pairs[::-4]]
    for name, chosen in [("sums_held_out.jsonl", held_out), ("sums.jsonl", trained)]:
        operands = dict.fromkeys([*chosen, *((b, a) for a, b in chosen)])
        rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in operands]
        (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write_questions(Path(__file__).parent)
