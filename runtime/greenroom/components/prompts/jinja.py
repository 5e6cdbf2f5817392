"""Sandboxed Jinja that fails where it would otherwise put the wrong text in a prompt."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from inspect import isbuiltin, ismethod
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from greenroom.schema.errors import DefinitionError, InvalidInput


@dataclass(frozen=True)
class Compiled:
    template: Template
    # Names that stand in single braces, as for `str.format`, and nowhere as variables.
    unfilled: frozenset[str]


class _Missing(StrictUndefined):
    # Inside a list, Jinja's own would print as "Undefined".
    __repr__ = StrictUndefined.__str__


class _Environment(ImmutableSandboxedEnvironment):
    def getitem(self, obj: Any, argument: Any) -> Any:
        found = super().getitem(obj, argument)
        if ismethod(found) or isbuiltin(found):
            return self.undefined(f"{argument} is a method of this {type(obj).__name__}, not a field")
        return found


class _KeysFirst(NodeTransformer):
    """Makes `order.items` mean the key, which Jinja would pass over for the method. `order.items()` stays a call."""

    def visit_Getattr(self, node: nodes.Getattr) -> nodes.Node:
        return nodes.Getitem(self.visit(node.node), nodes.Const(node.attr), "load", lineno=node.lineno)

    def visit_Call(self, node: nodes.Call) -> nodes.Node:
        callee, node.node = node.node, nodes.Const(None)
        self.generic_visit(node)
        self.generic_visit(callee)
        node.node = callee
        return node


_ENVIRONMENT = _Environment(undefined=_Missing, keep_trailing_newline=True)


@lru_cache(maxsize=1024)
def compiled(source: str) -> Compiled:
    """Kept out of ChatTemplate because a compiled template cannot be sent to an actor."""
    try:
        tree = _ENVIRONMENT.parse(source)
        if any(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport))):
            raise DefinitionError("A template cannot read files. Pass their text as a variable.")
        braced = {name for text in tree.find_all(nodes.TemplateData) for name in re.findall(r"{(\w+)}", text.data)}
        unfilled = frozenset(braced - {each.name for each in tree.find_all(nodes.Name)})
        return Compiled(_ENVIRONMENT.from_string(_KeysFirst().visit(tree).set_environment(_ENVIRONMENT)), unfilled)
    except TemplateSyntaxError as error:
        raise DefinitionError(f"Line {error.lineno} of a template is not valid Jinja: {error.message}") from None


def render(role: str, source: str, variables: Mapping[str, Any]) -> str:
    part = compiled(source)
    if name := min(part.unfilled & variables.keys(), default=None):
        raise InvalidInput(
            f"The template's {role} message would show {{{name}}} as it is. "
            f"Write {{{{ {name} }}}} for its value, or {{{{ '{{{name}}}' }}}} for that text."
        )
    try:
        return part.template.render(variables)
    except (TemplateError, TypeError) as error:
        given = ", ".join(map(repr, variables)) or "no variables"
        raise InvalidInput(f"Cannot fill in the template's {role} message: {error}. It was given {given}.") from None
