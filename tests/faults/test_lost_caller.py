"""A coordinator outlives its killed caller by a moment, and must record no failure in it."""

import asyncio
from unittest.mock import Mock

from greenroom.core.journal.protocol import RunIdentity
from greenroom.core.journal.records import Record, Started
from greenroom.core.placement import Call, Placement
from greenroom.runner.coordinator.pools import Pools, Task, TaskOwner
from greenroom.runner.wire import Mailbox, Settings
from greenroom.stores.entities import Claimant


async def test_a_step_that_waits_for_a_worker_is_left_for_the_next_owner():
    caller, run = Mailbox(), Mock(spec=TaskOwner)
    pools = Pools(caller, Settings("", Claimant("owner"), can_kill=True))
    call = Call("lead", Placement("agent", "lead", "lead"), b"")
    pools.submit(Task(1, RunIdentity("r", "salt"), Record.of(0, "lead", "run", Started()), call, owner=run))
    (starting,) = asyncio.all_tasks() - {asyncio.current_task()}

    caller.close()
    await starting

    run.end_unsent.assert_not_called()
