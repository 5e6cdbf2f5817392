"""Python functions as tools."""

import inspect
import re
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing, suppress
from functools import cached_property, partial
from importlib import import_module
from operator import attrgetter
from types import MethodType
from typing import Annotated, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import PydanticSerializationError

from greenroom.components.tools.base import Approval, Tool, ToolError, ToolOptions
from greenroom.context import Context, context_parameter
from greenroom.core.codec import explain
from greenroom.core.codec.unions import require_distinct
from greenroom.core.functions import defined, hints_of, layers_of, pieces_of, signature_of, start
from greenroom.core.options import require_known
from greenroom.schema.errors import DefinitionError, UnstorableValue

P = ParamSpec("P")
R = TypeVar("R")
_EMPTY_HEADING = re.compile(r"^(?:Arg(?:ument)?s|Param(?:eter)?s)(?::|\n-+)[ \t]*(?=\n\n|\n?\Z)", re.MULTILINE)


class Options(TypedDict, total=False):
    name: str
    description: str
    approval: Approval
    approval_expires_in: float
    idempotent: bool
    timeout: float
    isolated: bool
    num_gpus: float
    resources: Mapping[str, float]
    return_direct: bool


class UntitledSchema(GenerateJsonSchema):
    """Titles only repeat the names, at the price of tokens."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class FunctionTool(Tool, Generic[P, R]):
    """What `@tool` makes. Calling it calls the function, with no approval and no record."""

    def __init__(self, function: Callable[P, R], **options: Unpack[Options]) -> None:
        if not callable(function):
            raise DefinitionError(f"@tool takes a function, not {function!r}. Give a name as @tool(name=...).")
        require_known("@tool", options, Options.__annotations__)
        layers = layers_of(function)
        _require_function(layers)
        self.function = function
        named = next(layer for layer in layers if not isinstance(layer, partial))
        self.name = options.pop("name", "") or str(getattr(named, "__name__", type(named).__name__))
        declared = dict(signature_of(function).parameters)
        # A method in the body of its class, which `__get__` binds later.
        self.is_unbound = _is_unbound(layers) and next(iter(declared), None) in ("self", "cls")
        description, notes = _read_docstring(layers)
        self.description = options.pop("description", "") or description
        self.options = ToolOptions(**options)  # type: ignore[misc]
        hints = hints_of(function)
        self._context = context_parameter(hints)
        self._fields = {
            name: self._field(parameter, hints, notes.get(name))
            for name, parameter in list(declared.items())[self.is_unbound :]
            if name != self._context
        }
        try:
            self.parameters = self._model.model_json_schema(schema_generator=UntitledSchema)
        except PydanticUserError as error:
            reason = str(error).partition(". ")[0]
            raise DefinitionError(
                f"Tool {self.name!r} has a parameter that a model cannot fill in ({reason}). Use types that "
                "pydantic knows and that are defined above the tool; reach clients through ctx.deps."
            ) from None
        self.parameters.pop("title")
        require_distinct(self._model)
        self._check_predicate()

    def _field(self, parameter: inspect.Parameter, hints: dict[str, Any], note: str | None) -> tuple[Any, Any]:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise DefinitionError(
                f"Tool {self.name!r}: replace {parameter} with named parameters. "
                "If a decorator put it there, give that decorator's wrapper @functools.wraps."
            )
        if name == "ctx" and name not in hints:
            raise DefinitionError(f"Tool {self.name!r}: write `ctx: Context`, or the model is asked for it.")
        described = Field(alias=name, description=note) if note else Field(alias=name)
        default = ... if parameter.default is parameter.empty else parameter.default
        return Annotated[defined(hints.get(name, Any), f"Tool {self.name!r}"), described], default

    def __get__(self, instance: object, owner: type | None = None) -> "FunctionTool[..., R]":
        """On an instance, a method's tool is bound to it."""
        if instance is None or not self.is_unbound:
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), function=MethodType(self.function, instance), is_unbound=False, _method=self)
        return bound

    def _check_predicate(self) -> None:
        if callable(self.options.approval):
            for name, parameter in signature_of(self.options.approval).parameters.items():
                optional = parameter.kind is parameter.VAR_KEYWORD or parameter.default is not parameter.empty
                if name not in (*self._fields, "ctx") and not optional:
                    raise DefinitionError(
                        f"Tool {self.name!r}: its approval predicate takes {name!r}. "
                        f"Name its parameters after the tool's ({', '.join(self._fields)}), or ctx."
                    )

    @cached_property
    def _model(self) -> type[BaseModel]:
        # Numbered fields with aliases let a parameter be called `schema`, `json` or `_private`.
        numbered: dict[str, Any] = {f"field{index}": field for index, field in enumerate(self._fields.values())}
        return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **numbered)

    def _parse(self, arguments: dict[str, Any]) -> BaseModel:
        try:
            return self._model.model_validate(arguments, strict=False)
        except ValidationError as error:
            raise ToolError(f"Invalid arguments: {explain(error)}") from None

    def _typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self._fields, vars(self._parse(arguments)).values(), strict=True))

    def check(self, arguments: dict[str, Any]) -> dict[str, Any]:
        # What was given stays as it is: a validator that changes it must not be applied twice.
        full = self._dump(arguments)
        pinned: dict[str, Any] = _with_defaults(arguments, full)
        # Aliases and validators can reshape a nested value, and then its defaults have no place to go.
        with suppress(ToolError):
            if self._dump(pinned) == full:
                return pinned
        return pinned | arguments

    def _dump(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return self._parse(arguments).model_dump(mode="json", by_alias=True, round_trip=True, warnings=False)

    async def call(self, arguments: dict[str, Any], ctx: Context) -> Any:
        """`run` checks the arguments as it parses them."""
        return await self.run(arguments, ctx)

    async def needs_approval(self, arguments: dict[str, Any], ctx: Context) -> bool:
        return await super().needs_approval(self._typed(arguments), ctx)

    async def run(self, arguments: dict[str, Any], ctx: Context) -> Any:
        given = self._typed(arguments) | ({self._context: ctx} if self._context else {})
        function: Callable[..., Any] = self.function
        result = await start(partial(function, **given))
        if isinstance(result, Exception):
            raise result
        return await _collect(result, ctx) if isinstance(result, Iterator | AsyncIterator) else result

    def _is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function) or inspect.isasyncgenfunction(self.function)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A tool in an importable module is sent by name, so it shares that module's globals."""
        if method := vars(self).get("_method"):
            return FunctionTool.__get__, (method, cast(MethodType, self.function).__self__)
        module, name = getattr(self.function, "__module__", ""), getattr(self.function, "__qualname__", "")
        with suppress(AttributeError):
            if module != "__main__" and attrgetter(name)(sys.modules.get(module)) is self:
                return _imported, (module, name)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}


def _require_function(layers: Sequence[Any]) -> None:
    if isinstance(layers[0], type):
        name = layers[0].__name__
        raise DefinitionError(f"{name} is a class, not a tool. Pass an instance, {name}(), or a function.")
    if inner := next((layer for layer in layers if isinstance(layer, Tool)), None):
        raise DefinitionError(
            f"The tool {inner.name!r} is wrapped in another callable, which would skip its options, such as approval. "
            "Apply @tool once, above every other decorator."
        )


def _is_unbound(layers: Sequence[Any]) -> bool:
    """Whether it was written in a class, and has no instance yet."""
    owner = getattr(layers[-1], "__qualname__", "").rpartition(".")[0]
    return bool(owner) and not owner.endswith("<locals>") and not any(map(inspect.ismethod, layers))


def _read_docstring(layers: Sequence[Any]) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's note. Whatever is not taken as a note stays in the description."""
    documented = [layer for layer in layers if not isinstance(layer, partial)]
    # A callable object's __call__ comes before its class.
    documented.sort(key=lambda layer: not hasattr(layer, "__name__"))
    # functools.wraps copies even the docstring of the class `partial`.
    written = (layer.__doc__ for layer in documented if layer.__doc__ and layer.__doc__ != partial.__doc__)
    text = inspect.cleandoc(next(written, ""))
    text = text or (inspect.getdoc(documented[0]) if inspect.ismethod(documented[0]) else "") or ""
    known = signature_of(layers[-1]).parameters.keys() | signature_of(layers[0]).parameters.keys()
    notes = {}
    for entry in docstring_parser.parse(text).params:
        if entry.arg_name in known and entry.description and entry.arg_name not in notes:
            notes[entry.arg_name] = entry.description
            words = r"\s+".join(map(re.escape, entry.description.split()))
            lines = rf"^[ \t]*(?:[:@]\w+ [^:\n]*?)?{entry.arg_name}\b[^\n]*?\s+{words}[ \t]*$\n?"
            text = re.sub(lines, "", text, count=1, flags=re.MULTILINE)
    return re.sub(r"\n{3,}", "\n\n", _EMPTY_HEADING.sub("", text)).strip(), notes


def _with_defaults(given: Any, full: Any) -> Any:
    """What was given, and at every depth what parsing added to it."""
    if isinstance(given, dict) and isinstance(full, dict):
        defaults = {name: value for name, value in full.items() if value is not None}
        return defaults | {name: _with_defaults(value, full.get(name)) for name, value in given.items()}
    if isinstance(given, list) and isinstance(full, list) and len(given) == len(full):
        return list(map(_with_defaults, given, full))
    return given


def _imported(module: str, name: str) -> Any:
    return attrgetter(name)(import_module(module))


async def _collect(source: Iterator[Any] | AsyncIterator[Any], ctx: Context) -> Any:
    """Each piece reaches readers as a `custom` event; the model gets them all."""
    collected = []
    async with aclosing(pieces_of(source)) as pieces:
        async for piece in pieces:
            collected.append(piece)
            try:
                ctx.emit(piece)
            except (UnstorableValue, PydanticSerializationError):
                # An event holds fewer types than a result does, and is no reason to stop the tool halfway.
                continue
    return "".join(collected) if all(isinstance(piece, str) for piece in collected) else collected


@overload
def tool(function: Callable[P, R], /, **options: Unpack[Options]) -> FunctionTool[P, R]: ...
@overload
def tool(**options: Unpack[Options]) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[P, R] | None = None, /, **options: Unpack[Options]) -> Any:
    """Make a function a tool. Its annotations and docstring describe it to the model."""
    if function is None:
        return lambda function: FunctionTool(function, **options)
    return FunctionTool(function, **options)
