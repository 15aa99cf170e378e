"""`gridsight doctor`."""

from typing import Any, Dict, Iterable

import typer

from gridsight.cli.report import show


def doctor(
    self_test: bool = typer.Option(False, "--self-test", help="Run each decoder, kernel and device against the CPU."),
    as_json: bool = typer.Option(False, "--json", help="Print JSON."),
) -> None:
    """Show what this machine has, and the remedy for what it lacks. Exits with 1 if anything fails."""
    from gridsight.pipeline.doctor import machine, selftest
    from gridsight.pipeline.doctor.checks import Check

    findings: Dict[str, Any] = {}

    def run(checks: Iterable[Check]) -> None:
        for check in checks:
            verdict, detail = check.run()
            findings[check.name] = {"verdict": verdict, "detail": detail}
            if not as_json:
                print(f"{verdict:<7}{check.name:<25}{detail}", flush=True)

    run(machine.checks())
    if self_test:
        run(selftest.checks({name for name, finding in findings.items() if finding["verdict"] == "ok"}))
    if as_json:
        show(findings, as_json)
    if any(finding["verdict"] == "failed" for finding in findings.values()):
        raise typer.Exit(1)
