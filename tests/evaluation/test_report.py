from milepost.config import EvalConfig
from milepost.evaluation import Measured, Report, Skipped, describe_result, measure_sets
from tests.evaluation.stand_ins import giving, group, play


def result(*groups, name="sums"):
    config = EvalConfig(data="held.jsonl", temperature=1.0, samples_per_prompt=len(groups[0].episodes))
    return play(measure_sets({name: giving(*groups)}, config))[0]


def test_a_summary_gives_accuracy_pass_at_k_and_replies_to_three_prompts():
    rewards = [(1.0, 0.0), (0.0, 0.0), (0.0, 0.0), (1.0, 0.0)]
    lines = describe_result(result(*(group(*pair, prompt=f"q{n}") for n, pair in enumerate(rewards))))
    assert lines.splitlines()[:6] == [
        "held-out sums: accuracy 25.0% ± 14.4% (n = 8)",
        "  pass@1 25.0% ± 14.4%, pass@2 50.0% ± 28.9%",
        "  prompt: q0",
        "   reply: 4",
        "  reward: 1",
        "  prompt: q1",
    ]
    assert lines.count("prompt:") == 3


def test_other_rewards_are_not_called_accuracy_and_failures_are_shown():
    assert describe_result(result(group(0.5), group("KeyError")), 3, replies=False).splitlines() == [
        "held-out sums: reward 0.500 at step 3 (n = 1, 1 unscored)",
        "  the reward's first failure: KeyError",
    ]
    assert describe_result(Measured("mine", {"reward": 1})) == "held-out mine: reward 1.000"


def test_a_long_reply_keeps_both_ends_on_one_line():
    reply = describe_result(result(group(1.0, text="well\n" + "so " * 999 + "it is 4"))).splitlines()[2]
    assert reply.startswith(r"   reply: well\nso")
    assert reply.endswith("it is 4")
    assert len(reply) < 250


def test_replies_are_shown_at_the_first_and_last_point_and_the_change_is_from_the_first(run):
    report = Report(run.write, run.screen, [])
    report.point(0, [Skipped("sums", "It broke.")], lag_steps=0, is_last=False)
    for step, reward in [(1, 0.0), (2, 1.0), (3, 1.0)]:
        report.point(step, [result(group(reward))], lag_steps=0, is_last=step == 3)
    assert run.rows[0] == {"step": 0, "name": "sums", "skipped": "It broke."}
    assert run.screen.warnings == ["held-out sums: skipped at step 0. It broke."]
    assert ["reply:" in note for note in run.screen.notes] == [True, False, True]
    assert "+100.0 points since step 1" in run.screen.notes[2]


def test_a_resumed_run_compares_each_set_with_its_own_first_point(run):
    earlier = [
        {"step": 0, "name": "a", "reward": 0.25},
        {"step": 0, "name": "b", "skipped": "It broke."},
        {"step": 5, "name": "a", "reward": 0.5},
        {"step": 5, "name": "b", "reward": 0.75},
    ]
    results = [result(group(0.5), name=name) for name in "ab"]
    Report(run.write, run.screen, earlier).point(10, results, lag_steps=0, is_last=False)
    assert run.screen.notes == [
        "held-out a: reward 0.500 at step 10 (n = 1), +0.250 since step 0",
        "held-out b: reward 0.500 at step 10 (n = 1), -0.250 since step 5",
    ]
