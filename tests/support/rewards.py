def letters(episode):
    return sum("a" <= character <= "z" for character in episode.text) / 8


def declines(episode):
    return None


def broken(episode):
    return episode.metadata["missing column"]


def fails_on_odd_samples(episode):
    if int(episode.id[-1]) % 2:
        raise RuntimeError("the judge is away")
    return {"letters": letters(episode), "bonus": 1.0}


def equals_label(episode):
    return episode.text == episode.label
