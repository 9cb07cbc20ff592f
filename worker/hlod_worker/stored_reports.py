"""Keeps the last self-check's report for each card, driver and release, in the store."""

import logging

from hlod_schemas.problems import Failure
from hlod_store.artifacts import Artifacts
from hlod_worker.self_check import Environment, Report

_HOLD_SECONDS = 365 * 24 * 3600  # a report is small, and is read only when a worker starts

log = logging.getLogger(__name__)


def load(artifacts: Artifacts, environment: Environment) -> Report | None:
    try:
        stored = artifacts.get(_name(environment))
        return None if stored is None else Report.from_json(stored)
    except (Failure, ValueError) as error:
        log.warning("the last self-check's report cannot be read", extra={"reason": str(error)})
        return None


def save(artifacts: Artifacts, report: Report) -> None:
    try:
        if report.subject:
            artifacts.put(_name(report.subject), report.to_json().encode(), _HOLD_SECONDS)
    except Failure as failure:
        log.warning("the self-check's report cannot be stored", extra={"reason": str(failure)})


def _name(environment: Environment) -> str:
    return f"self_checks/{environment.key}"
