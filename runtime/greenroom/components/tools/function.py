"""Python functions as tools."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from importlib import import_module
from typing import Annotated, Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, overload

import docstring_parser
from pydantic import BaseModel, ConfigDict, Field, PydanticUserError, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema

from greenroom.components.tools.base import Approval, Tool, ToolError, ToolOptions
from greenroom.context import Context, context_parameter
from greenroom.core.codec import explain
from greenroom.core.codec.unions import require_distinct
from greenroom.core.functions import call_anywhere, hints_of
from greenroom.core.options import require_known
from greenroom.schema.errors import DefinitionError

P = ParamSpec("P")
R = TypeVar("R")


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
        self.function = function
        original = getattr(function, "func", function)
        self.name = options.pop("name", "") or str(getattr(original, "__name__", type(original).__name__))
        docstring = docstring_parser.parse(inspect.getdoc(original) or "")
        self.description = options.pop("description", "") or (docstring.description or "").strip()
        self.options = ToolOptions(**options)  # type: ignore[misc]
        try:
            hints = hints_of(function)
            self._context = context_parameter(hints)
            self._fields = self._read_fields(hints, {each.arg_name: each.description for each in docstring.params})
            self.parameters = self._model.model_json_schema(schema_generator=UntitledSchema)
        except (NameError, PydanticUserError) as error:
            reason = str(error).partition(". ")[0]
            raise DefinitionError(
                f"Tool {self.name!r} has a parameter that a model cannot fill in ({reason}). Use types that "
                "pydantic knows and that are defined above the tool; reach clients through ctx.deps."
            ) from None
        self.parameters.pop("title")
        require_distinct(self._model)
        self._check_predicate()

    def _read_fields(self, hints: dict[str, Any], notes: dict[str, str | None]) -> dict[str, tuple[Any, Any]]:
        found = {}
        bound = getattr(self.function, "keywords", ())
        for name, parameter in inspect.signature(self.function).parameters.items():
            if name == self._context or name in bound:
                continue
            if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
                raise DefinitionError(f"Tool {self.name!r}: replace {parameter} with named parameters.")
            if name == "ctx" and name not in hints:
                raise DefinitionError(f"Tool {self.name!r}: write `ctx: Context`, or the model is asked for it.")
            described = Field(alias=name, description=notes[name]) if notes.get(name) else Field(alias=name)
            default = ... if parameter.default is parameter.empty else parameter.default
            found[name] = (Annotated[hints.get(name, Any), described], default)
        return found

    def _check_predicate(self) -> None:
        if callable(self.options.approval):
            for name, parameter in inspect.signature(self.options.approval).parameters.items():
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
        if inspect.isasyncgenfunction(function):
            return await _collect(function(**given), ctx)
        return await call_anywhere(function, **given)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A tool in an importable module is sent by name, so it shares that module's globals."""
        module, name = getattr(self.function, "__module__", None), getattr(self.function, "__name__", "")
        if module != "__main__" and getattr(sys.modules.get(module or ""), name, None) is self:
            return _imported, (module, name)
        return super().__reduce_ex__(protocol)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_model"}


def _with_defaults(given: Any, full: Any) -> Any:
    """What was given, and at every depth what parsing added to it."""
    if isinstance(given, dict) and isinstance(full, dict):
        defaults = {name: value for name, value in full.items() if value is not None}
        return defaults | {name: _with_defaults(value, full.get(name)) for name, value in given.items()}
    if isinstance(given, list) and isinstance(full, list) and len(given) == len(full):
        return list(map(_with_defaults, given, full))
    return given


def _imported(module: str, name: str) -> Any:
    return getattr(import_module(module), name)


async def _collect(pieces: Any, ctx: Context) -> Any:
    """Each piece reaches readers as a `custom` event; the model gets them all."""
    collected = []
    async for piece in pieces:
        ctx.emit(piece)
        collected.append(piece)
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
