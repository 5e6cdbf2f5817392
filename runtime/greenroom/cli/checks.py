"""What `greenroom doctor` looks at. Each check gives a finding, or raises a problem that names its fix."""

import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import aclosing
from importlib import import_module
from importlib.metadata import requires, version
from types import MethodType
from typing import Any, Literal

from packaging.requirements import Requirement

from greenroom.agents.middleware.base import Middleware
from greenroom.components.models.base import MODEL_STRINGS, ChatModel
from greenroom.components.models.transport.endpoint import Endpoint
from greenroom.runner.runner import Runner
from greenroom.sandbox.bubblewrap import Bubblewrap
from greenroom.sandbox.protocol import BoxLost
from greenroom.sandbox.sandbox import Sandbox
from greenroom.schema.errors import DefinitionError, HostError
from greenroom.schema.messages import Message
from greenroom.stores import inspect_store, locate
from greenroom.stores.urls import without_password

Status = Literal["ok", "note", "problem"]
Finding = tuple[Status, str]
MODEL_SECONDS = 30


async def check_store(store: str | None) -> Finding:
    location = locate(store)
    current, name = await inspect_store(location), without_password(location)
    if current is None:
        return "ok", f"{name} does not exist yet. The first run will create it."
    if current:
        return "ok", f"{name} is ready."
    return "note", (
        f"{name} has an older format, which the next command that opens it will upgrade for good. "
        "First stop the old version's processes, and make a backup."
    )


async def check_cluster(address: str | None) -> Finding:
    ours, ray = version("greenroom"), version("ray")
    wanted = next(each for each in map(Requirement, requires("greenroom") or ()) if each.name == "ray")
    if not wanted.specifier.contains(ray, prereleases=True):
        raise HostError(f"Greenroom {ours} does not work with Ray {ray}. Install '{wanted}'.")
    versions = f"Greenroom {ours}, Python {platform.python_version()} and Ray {ray}"
    if address is None:
        return "ok", f"None is set, so runs stay on this machine, which has {versions}."
    nodes: list[tuple[str, str | None]] = import_module("greenroom_ray.versions").node_versions(address)
    if silent := [node for node, theirs in nodes if theirs is None]:
        raise HostError(f"No answer came from {', '.join(silent)}. Read Ray's logs there, and start it again.")
    if others := [f"{node} has {theirs or 'none'}" for node, theirs in nodes if theirs != ours]:
        raise HostError(f"This is Greenroom {ours}, but {', '.join(others)}. Install {ours} on every node.")
    return "ok", f"{address} has {len(nodes)} node{'s' * (len(nodes) > 1)}, with {versions}."


async def check_model(model: ChatModel, endpoint: Endpoint) -> Finding:
    """Only a real request shows that the URL, the key and the model's name all work. It is dropped once answered."""
    if not str(endpoint):
        return "ok", f"{model.name or type(model).__name__} names no server, so there is no key to try."
    once = model.bind_tools([])
    once.endpoints, once.rate_limit, once.max_retries, once.idle_timeout = [endpoint], None, 0, MODEL_SECONDS
    async with aclosing(once.stream([Message.user("Reply with the word OK.")])) as chunks:
        await anext(chunks)
    return "ok", f"{model.name} answers at {endpoint.settled()}."


async def check_keys(has_program: bool) -> Finding:
    """For when no model is known, and so none can be asked."""
    keys = [name for provider in MODEL_STRINGS if os.environ.get(name := f"{provider.upper()}_API_KEY", "").strip()]
    found = f"These keys are set: {', '.join(keys)}." if keys else "No provider's key is set."
    if has_program:
        return "note", f"The program holds no model to try, though it may choose one as it runs. {found}"
    return "note", f"{found} To try your program's models, name it: greenroom doctor app.py:agent"


async def check_sandbox(used: Iterable[Sandbox]) -> Finding:
    backends = [each.backend for each in used]
    if backends and not any(isinstance(each, Bubblewrap) for each in backends):
        return "note", "The program has a backend of its own, which was not tried."
    try:
        await Bubblewrap().check()
    except (BoxLost, DefinitionError) as error:
        if backends:
            return "problem", str(error)
        return "note", f"This matters only if you use a Sandbox. {error}"
    return "ok", "One starts on this machine."


def parts_of(runner: Runner[Any, Any]) -> Iterator[object]:
    """A program's definitions, and what they hold: its models and sandboxes among the rest."""
    pending: list[object] = [each for root in runner.roots.values() for each in root.tree()]
    definitions, seen = {id(each) for each in pending}, set()
    # The loop reaches what it appends.
    for part in pending:
        if id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(part, list | tuple):
            pending += part
        elif isinstance(part, MethodType):
            pending.append(part.__self__)
        elif id(part) in definitions or isinstance(part, Middleware) or type(part).__module__.startswith("greenroom."):
            pending += getattr(part, "__dict__", {}).values()
