import pytest


@pytest.mark.parametrize("reply", ["yes", "too dear"])
def test_only_the_dear_ticket_waits_for_approval(example, reply):
    shown = example("approval.py", typed=reply)
    assert shown.count("Type yes") == 1 and "Booked the airport bus" in shown
    assert ("Booked the flight" in shown, "too dear" in shown) == (reply == "yes", reply != "yes")


def test_the_edited_text_is_what_is_posted(example):
    shown = example("review_and_edit.py", typed="Closed on Monday.")
    assert "Posted to general: Closed on Monday." in shown and "Posted to general: The office" not in shown


@pytest.mark.slow
def test_a_new_process_brings_the_answer(example):
    question, command = example("follow_up.py").splitlines()
    assert question == "Which city are you going to?"
    assert "around Porto" in example("follow_up.py", command.split()[-2], "Porto")
