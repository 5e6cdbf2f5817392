"""Small agents for the multi-agent tests."""

from greenroom import Agent
from greenroom.testing import ScriptedModel


def says(name, *script, **options):
    return Agent(name, ScriptedModel(*script), **options)


def transcript(messages):
    return " / ".join(f"{message.role}: {message.text}" for message in messages)


def echo(name, **options):
    """Answers with all that it was given."""
    return says(name, transcript, **options)


def times_heard(messages, name):
    return sum(message.text.startswith(f"[{name}] said") for message in messages)
