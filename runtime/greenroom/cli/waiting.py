"""Picking interrupts out of the inbox."""

from dataclasses import dataclass

from greenroom.runner.client.operations import Operations
from greenroom.schema.interrupts import Interrupt, InterruptKind


@dataclass(frozen=True, slots=True)
class Selection:
    job: str | None
    tool: str | None
    kind: InterruptKind | None

    async def oldest(self, operations: Operations, tenant: str, limit: int) -> list[Interrupt]:
        """The store filters by job alone, so this reads further back until enough match."""
        reach = limit
        while True:
            found = await operations.interrupts(job=self.job, tenant=tenant, limit=reach)
            matching = [each for each in found if self.kind in (None, each.kind) and self.tool in (None, _tool(each))]
            if len(matching) >= limit or len(found) < reach:
                return matching[:limit]
            reach *= 16


def _tool(interrupt: Interrupt) -> str | None:
    if interrupt.kind == "approval":
        return str(interrupt.info["tool"])
    if interrupt.kind == "unknown_outcome" and interrupt.info["step"] == "tool":
        return str(interrupt.info["name"])
    return None
