"""Coloured shapes on black: their prompts, careless drawings of them, and a reward for careful ones."""

import itertools
import random

import numpy as np
from PIL import Image, ImageDraw

SIDE_PX, RADIUS_PX = 32, 7.5
COLOURS = {"red": (255, 40, 40), "green": (40, 255, 40), "blue": (60, 60, 255), "yellow": (255, 255, 40)}
SHAPES = ("circle", "square", "triangle")
PLACES = {"left": (9, 16), "right": (23, 16), "top": (16, 9), "bottom": (16, 23)}
SUBJECTS = list(itertools.product(COLOURS, SHAPES, PLACES))
HELD_OUT = random.Random(0).sample(SUBJECTS, 8)
"""No drawing or prompt that is trained on has these three words together."""
TRAINED = [subject for subject in SUBJECTS if subject not in HELD_OUT]


def prompt_of(colour, shape, place):
    return f"a {colour} {shape} at the {place}"


def draw(colour, shape, x, y, radius):
    finer = 4  # Drawn large and scaled down, for smooth edges.
    image = Image.new("RGB", (SIDE_PX * finer,) * 2)
    left, top, right, bottom = (finer * edge for edge in (x - radius, y - radius, x + radius, y + radius))
    pen = ImageDraw.Draw(image)
    if shape == "triangle":
        pen.polygon([(finer * x, top), (right, bottom), (left, bottom)], COLOURS[colour])
    else:
        (pen.ellipse if shape == "circle" else pen.rectangle)([left, top, right, bottom], COLOURS[colour])
    return image.reduce(finer)


def careless_drawings():
    """Each is roughly in place and mostly too small, and many have another colour or shape."""
    rng = random.Random(0)
    for colour, shape, place in TRAINED * 50:
        drawn_colour = colour if rng.random() < 0.5 else rng.choice(list(COLOURS))
        drawn_shape = shape if rng.random() < 0.5 else rng.choice(SHAPES)
        x, y = (centre + rng.uniform(-3, 3) for centre in PLACES[place])
        image = draw(drawn_colour, drawn_shape, x, y, rng.uniform(0.55, 1.05) * RADIUS_PX)
        yield {"prompt": prompt_of(colour, shape, place), "image": image}


def prompts():
    return [{"prompt": prompt_of(*subject), "subject": subject} for subject in TRAINED]


def held_out():
    return [{"prompt": prompt_of(*subject), "subject": subject} for subject in HELD_OUT]


def likeness(episode):
    """The overlap with a careful drawing, over their union, in each colour channel. 1 is a perfect copy."""
    colour, shape, place = episode.metadata["subject"]
    drawn, wanted = np.array(episode.image), np.array(draw(colour, shape, *PLACES[place], RADIUS_PX))
    return np.minimum(drawn, wanted).sum() / np.maximum(drawn, wanted).sum()
