"""Judging a trial by its ledger alone."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from benchmarks.chaos import scenario
from benchmarks.chaos.faults import ACTORS, TARGETS, Fault, Landed
from benchmarks.chaos.ledger import Entry, Reader
from greenroom.stores.entities import LEASE_SECONDS


@dataclass(frozen=True)
class Verdict:
    counts: dict[str, int]
    violations: dict[str, list[str]]
    recoveries: list[float]
    # Those that did not also have to wait for a frozen process, or for the lease of a driver that was killed.
    plain_recoveries: list[float]


def judge(reader: Reader, landed: Sequence[Landed], planned: int) -> Verdict:
    runs, completed = reader.entries("admitted"), reader.entries("completed")
    effects: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for each in reader.entries("effect"):
        effects[each.step, each.subject].append(each)
    repeats = {name: entries for name, entries in effects.items() if len(entries) > 1}
    retried = {name: entries for name, entries in repeats.items() if name[0] in scenario.IDEMPOTENT}
    approved_at = {each.subject: each.at for each in reversed(reader.entries("approved"))}
    due = {effect for each in completed for effect in scenario.expected_effects(each.subject)}

    faults = Counter(each.fault for each in landed)
    counts = {"runs": len(runs), "faults": len(landed)}
    for target in TARGETS:
        for blow in ("kill", "short freeze", "long freeze"):
            label = f"{target} actor" if target in ACTORS else target
            counts[f"{label}: {blow}"] = sum(
                n for each, n in faults.items() if (each.blow, each.target) == (blow, target)
            )
    counts["unknown outcomes"] = len({each.detail for each in reader.entries("unknown")})
    counts["of those, calls that never began"] = _never_began(reader)
    counts["idempotent effects retried"] = len(retried)
    violations = {
        "lost runs": sorted(reader.unfinished()),
        "wrong outputs": [each.detail for each in completed if each.detail != scenario.expected_output(each.subject)],
        "repeated effects": [str(entries) for name, entries in repeats.items() if name not in retried],
        "missing effects": [scenario.receipt(*name) for name in sorted(due - effects.keys())],
        "retries under a new key": [str(each) for each in retried.values() if len({one.detail for one in each}) > 1],
        "gated calls without approval": [
            each.subject
            for each in reader.entries("began")
            if each.step == scenario.GATED and each.at < approved_at.get(each.subject, float("inf"))
        ],
        "errors that reached the caller": [f"{each.subject}: {each.detail}" for each in reader.entries("error")],
        "faults that found no work": ["the runs stalled"] * (planned - len(landed)),
    }
    deaths = [each for each in landed if each.fault.blow == "kill" and each.fault.target in ACTORS]
    recoveries = {death.at: seconds for death in deaths if (seconds := _recovery(reader, death)) is not None}
    thawed = {float(each.subject): each.at for each in reader.entries("thawed")}
    waits = list(thawed.items())
    waits += [(each.at, each.at + LEASE_SECONDS) for each in landed if each.fault == Fault("kill", "driver")]
    plain = [took for at, took in recoveries.items() if not any(start < at + took and at < end for start, end in waits)]
    return Verdict(counts, violations, list(recoveries.values()), plain)


def _never_began(reader: Reader) -> int:
    """Questions about a call whose tool was not entered since the question before."""
    count, last_asked = 0, dict[tuple[str, str], float]()
    first_askings = {each.detail: each for each in reversed(reader.entries("unknown"))}
    for asked in sorted(first_askings.values(), key=lambda each: each.at):
        call = asked.subject, asked.step
        count += not any(last_asked.get(call, 0) < each.at < asked.at for each in reader.about("began", *call))
        last_asked[call] = asked.at
    return count


def _recovery(reader: Reader, death: Landed) -> float | None:
    """Seconds until a step that the death cut short is entered again, or put to the operator. None if it cut none."""
    began = reader.entries("began")
    latest = {(each.step, each.subject): each for each in began if each.at < death.at}
    if death.fault.target == "Runner":
        # Tools run on without it, but every model call in progress is dropped.
        hit = {
            name
            for name, each in latest.items()
            if each.detail == death.driver
            and each.step.startswith(scenario.MODEL)
            and death.at - each.at < 5 * scenario.STEP_SECONDS
        }
    else:
        hit = {name for name, each in latest.items() if each.pid in death.pids}
    later = (each for each in [*began, *reader.entries("unknown")] if each.at > death.at and each.pid not in death.pids)
    return min((each.at - death.at for each in later if (each.step, each.subject) in hit), default=None)


def table(verdicts: Mapping[str, Verdict]) -> str:
    columns = [_figures(verdict) for verdict in verdicts.values()]
    rows = [["", *verdicts], ["---"] * (len(verdicts) + 1)]
    rows += [[label, *(column[label] for column in columns)] for label in columns[0]]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _figures(verdict: Verdict) -> dict[str, str]:
    counts = verdict.counts | {label: len(cases) for label, cases in verdict.violations.items()}
    times = verdict.recoveries
    return {label: f"{count:,}" for label, count in counts.items()} | {
        "recoveries timed": str(len(times)),
        "median recovery": f"{median(times):.1f} s" if times else "",
        "worst recovery": f"{max(times):.1f} s" if times else "",
        "worst with no freeze or lost driver": f"{max(plain):.1f} s" if (plain := verdict.plain_recoveries) else "",
    }
