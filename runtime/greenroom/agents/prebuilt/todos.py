"""A to-do list that the model keeps and readers see."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from greenroom.components.tools.function import tool
from greenroom.context import Context


class Todo(BaseModel):
    text: str = Field(min_length=1, max_length=500)
    status: Literal["pending", "in_progress", "done"] = "pending"


@tool(idempotent=True)
async def write_todos(todos: Annotated[list[Todo], Field(max_length=100)], ctx: Context) -> str:
    """Replace your to-do list, which the user can see. Send the whole list each time, finished items included."""
    ctx.emit({"todos": [todo.model_dump() for todo in todos]})
    return f"{sum(todo.status == 'done' for todo in todos)} of {len(todos)} done."
