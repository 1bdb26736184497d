import numpy as np
import pytest

from milepost.schedule.lengths import ReplyLengths


def reservation_after(replies, longest=4096):
    lengths = ReplyLengths(longest)
    for tokens in replies:
        lengths.add(int(tokens))
    return lengths.reservation()


def test_before_any_reply_has_ended_the_longest_is_reserved():
    assert reservation_after([]) == 4096


def test_a_few_early_short_replies_do_not_give_the_room_away():
    assert reservation_after([20] * 30) > 1500


def test_replies_of_one_length_get_that_length():
    assert reservation_after([300] * 5000) == pytest.approx(300, rel=0.01)


def test_with_a_long_tail_a_reply_gets_what_one_holds_on_average():
    replies = np.tile([10] * 19 + [2000], 300)
    held_at_each_pass = np.concatenate([np.arange(tokens) for tokens in replies])
    assert reservation_after(replies) == pytest.approx(held_at_each_pass.mean(), rel=0.02)
