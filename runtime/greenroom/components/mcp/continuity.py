"""Noticing that a run's calls have moved to a new connection, where the server has none of their state."""

from dataclasses import dataclass

from greenroom.components.mcp.connection import Connection
from greenroom.core.addresses import segment
from greenroom.core.frame import Frame
from greenroom.core.journal.records import Done


@dataclass
class Continuity:
    """One call's view of what an agent last did with a server.

    That is on record, since a run may resume in any process. It is either the id of the connection that answered,
    or the address of the reply whose calls were held back because that connection was gone.
    """

    frame: Frame
    connection: Connection
    is_broken: bool = False

    async def check(self) -> None:
        if not self.connection.is_stateful or self.frame.agent in self.connection.users:
            return
        _, records = await self.frame.env.journal.load(self._log().scope.key)
        last = records[-1].read(Done).value if records else {}
        # The model wrote all the calls of one reply before it could learn of the loss.
        self.is_broken = last.get("connection", self.connection.id) != self.connection.id
        self.is_broken |= last.get("told") == self._reply

    def note_told(self) -> None:
        self._append({"told": self._reply})

    def note_answered(self) -> None:
        if self.connection.is_stateful and not self.is_broken and self.frame.agent not in self.connection.users:
            self.connection.users.add(self.frame.agent)
            self._append({"connection": self.connection.id})

    @property
    def _reply(self) -> str:
        return self.frame.address.rpartition("/")[0]

    def _log(self) -> Frame:
        root = self.frame._replace(address=self.frame.address.partition("/")[0])
        return root.at(segment(f"mcp:{self.frame.agent}:{self.connection.target.name}")).enter()

    def _append(self, entry: dict[str, str]) -> None:
        self.frame.env.journal.append(self._log().at("connection").record("decision", Done(entry)))
