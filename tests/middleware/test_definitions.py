import re
from functools import wraps

import pytest

from greenroom import DefinitionError, Middleware, Redact


async def hook(self, *arguments): ...


@pytest.mark.parametrize("name", ["before_tool_call", "before_tools", "wrap_tool_call", "beforeTool", "on_tool"])
def test_a_misspelt_hook_is_refused(name):
    with pytest.raises(DefinitionError, match=rf"Guard.{name} would never be called.*before_tool, "):
        type("Guard", (Middleware,), {name: hook})
    with pytest.raises(DefinitionError, match="never be called"):
        type("Guard", (type("Mixin", (), {name: hook}), Middleware), {})


def test_a_hook_of_the_wrong_kind_is_refused():
    with pytest.raises(DefinitionError, match="async def before_tool"):
        type("Guard", (Middleware,), {"before_tool": lambda self, call, ctx: None})
    with pytest.raises(DefinitionError, match="without `async`"):
        type("Guard", (Middleware,), {"screen": hook})


def test_helpers_settings_and_decorated_hooks_are_accepted():
    decorated = wraps(hook)(lambda *arguments: hook(*arguments))
    type("Guard", (Middleware,), {"_before_all": hook, "lookup": hook, "on_call": True, "before_tool": decorated})


@pytest.mark.parametrize("text", ["[CARD]", "[card number]", "<EMAIL>", "***", "*", "XXXX-XXXX", "REDACTED", ""])
def test_a_replacement_given_as_a_rule_is_refused(text):
    with pytest.raises(DefinitionError, match=re.escape(f"replacement={text!r}")):
        Redact(r"\d{4}", text)


def test_later_patterns_are_still_patterns():
    redact = Redact(r"\d{4}", "[A-C]", "hunter", re.compile("[yz]"), replacement="_")
    assert redact.screen("1234 B hunter z ok") == "_ _ _ _ ok"
