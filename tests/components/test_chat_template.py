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
        (ChatTemplate(("user", "{{ book.title }}")), {"book": "Emma"}, "title is a method"),
        (ChatTemplate(("user", "{{ order.items }}")), {"order": {}}, "items is a method"),
        (ChatTemplate(("user", "Answer {question}")), {"question": "Why?"}, "Write {{ question }}"),
    ],
)
async def test_a_template_that_cannot_be_filled_says_why(template, values, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        await template.invoke(values)


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("{{ order.items }}", "['tea']"),
        ("{% if order.values %}some{% else %}none{% endif %}", "none"),
        ("{% for key, _ in order.items() %}{{ key }} {% endfor %}", "items values "),
        ("Reply as {name}: {{ '{order}' }}", "Reply as {name}: {order}"),
        ("Ann{% if order %} (buyer){% endif %}\nBob", "Ann (buyer)\nBob"),
        ("Ann {# a note #}\nBob {% if order -%}\n  Cy{% endif %}", "Ann \nBob Cy"),
        ("{% for each in order.items %}{{ loop.index }}. {{ each.title() }}{% endfor %}", "1. Tea"),
    ],
)
async def test_a_template_gives_the_text_that_it_seems_to(source, text):
    (message,) = await ChatTemplate(("user", source)).invoke({"order": {"items": ["tea"], "values": []}})
    assert message.text == text


async def test_optional_history_may_be_left_out():
    fixed = Message.user("{{ as it is }}")
    assert await ChatTemplate(ChatTemplate.history(optional=True), fixed).invoke({}) == [fixed]


@pytest.mark.parametrize("part", [("user", "{{ open"), ("user", "{% include 'notes.txt' %}"), ("robot", "hi"), "hi"])
def test_a_bad_part_is_refused_at_once(part):
    with pytest.raises(DefinitionError):
        ChatTemplate(part)
