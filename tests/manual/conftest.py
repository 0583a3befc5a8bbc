"""Ends the report with how much of the manual ran."""

from collections import Counter, defaultdict

_OUTCOMES = ("passed", "skipped", "failed")


def pytest_terminal_summary(terminalreporter):
    commands, blocks = Counter(), defaultdict(set)
    for outcome in _OUTCOMES:
        for report in terminalreporter.stats.get(outcome, []):
            if step := dict(getattr(report, "user_properties", ())).get("manual"):
                commands[outcome] += step["kind"] == "sh"
                blocks[step["block"]].add(outcome)
    if blocks:
        whole = Counter(" and ".join(sorted(outcomes)) for outcomes in blocks.values())
        terminalreporter.section("the manual")
        for title, counts in (("blocks and examples", whole), ("shell commands", commands)):
            terminalreporter.line(f"{title}: " + ", ".join(f"{n} {name}" for name, n in counts.most_common()))
