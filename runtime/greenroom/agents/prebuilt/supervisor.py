"""An agent that directs workers, who always hand the conversation back."""

from collections.abc import Sequence
from typing import Any

from typing_extensions import TypeForm

from greenroom.agents.agent import Agent, Instruction
from greenroom.agents.base import BaseAgent, Out
from greenroom.agents.middleware.base import Middleware
from greenroom.components.models.base import ModelSource
from greenroom.compose.tools.node import ToolSource
from greenroom.schema.errors import DefinitionError

INSTRUCTION = """\
You lead a team. Transfer the conversation to the worker best suited to the next piece of the task, one worker at a \
time, with a note that says what you need. Each worker's report comes back to you under its name. Check the report, \
and transfer again if something is missing or wrong. When the task is done, give the user the whole answer yourself."""


class Supervisor(Agent[Out]):
    """It gives the output itself, unless a worker calls `exit_flow`. Each transfer takes one of `max_iterations`."""

    takes_turn_back = True

    def __init__(
        self,
        name: str,
        model: ModelSource,
        workers: Sequence[BaseAgent[Any]],
        *,
        description: str = "",
        instruction: Instruction = INSTRUCTION,
        tools: ToolSource = (),
        output_type: TypeForm[Out] = str,  # type: ignore[assignment]
        output_key: str | None = None,
        middleware: Sequence[Middleware] = (),
        max_iterations: int = 20,
    ) -> None:
        if not workers:
            raise DefinitionError(f"Supervisor {name!r} needs at least one worker.")
        super().__init__(
            name,
            model,
            description=description,
            instruction=instruction,
            tools=tools,
            subagents=workers,
            output_type=output_type,
            output_key=output_key,
            middleware=middleware,
            max_iterations=max_iterations,
        )
