from typing import Any

import pytest

from greenroom import Chain, ChatTemplate, DefinitionError, InvalidInput, Message, Runner

TEMPLATE = ChatTemplate(("system", "You serve {{ shop }}."), ChatTemplate.history(), ("user", "{{ question }}"))


async def test_values_and_history_stay_text_even_after_being_stored(store):
    history = [Message.user("{{ shop }}"), Message.assistant("{% raw %}")]
    values = {"shop": "<A&B>", "history": history, "question": "{{ 7 * 7 }}"}
    expected = [Message.system("You serve <A&B>."), *history, Message.user("{{ 7 * 7 }}")]
    assert await TEMPLATE.invoke(values) == expected
    flow = Chain(dict[str, Any], list[Message]).then(TEMPLATE).compile()
    async with Runner(flow, store=store, host="local") as runner:
        assert (await runner.run(values)).output == expected


@pytest.mark.parametrize(
    ("template", "values", "complaint"),
    [
        (TEMPLATE, {"shop": "A", "history": []}, "'question' is undefined"),
        (TEMPLATE, {"shop": "A", "question": "B"}, "needs messages in 'history'"),
        (TEMPLATE, {"shop": "A", "question": "B", "history": "hello"}, "list of Messages"),
        (ChatTemplate(("user", "{{ [absent] }}")), {}, "'absent' is undefined"),
        (ChatTemplate(("user", "{{ text.__class__ }}")), {"text": ""}, "unsafe"),
    ],
)
async def test_a_template_that_cannot_be_filled_says_why(template, values, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        await template.invoke(values)


async def test_optional_history_may_be_left_out():
    fixed = Message.user("{{ as it is }}")
    assert await ChatTemplate(ChatTemplate.history(optional=True), fixed).invoke({}) == [fixed]


@pytest.mark.parametrize("part", [("user", "{{ open"), ("user", "{% include 'notes.txt' %}"), ("robot", "hi"), "hi"])
def test_a_bad_part_is_refused_at_once(part):
    with pytest.raises(DefinitionError):
        ChatTemplate(part)
