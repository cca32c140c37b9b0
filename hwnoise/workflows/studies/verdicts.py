"""A published claim with the verdict that a study's results support."""

import textwrap
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass
from typing import Literal

from hwnoise.runfile.tables import Table

type Verdict = Literal["holds", "does not hold", "not shown"]


@dataclass(frozen=True)
class Claim:
    """The field names are the columns of claims.csv and the keys of the JSON output."""

    claim: str
    verdict: Verdict
    why: str


def to_verdict(holds: bool) -> Verdict:
    return "holds" if holds else "does not hold"


def combine_verdicts(verdicts: Collection[Verdict]) -> Verdict:
    """Return the verdict that all of a claim's parts hold."""
    if "does not hold" in verdicts:
        return "does not hold"
    return "not shown" if "not shown" in verdicts else "holds"


def format_claims(claims: Iterable[Claim]) -> str:
    """Return each verdict and claim on one line, above its wrapped reason."""
    wrapper = textwrap.TextWrapper(100, initial_indent="    ", subsequent_indent="    ")
    return "\n".join(f"{item.verdict.upper()}: {item.claim}\n{wrapper.fill(item.why)}" for item in claims)


def tabulate_claims(title: str, claims: Iterable[Claim]) -> Table:
    return Table(title, ["claim", "verdict", "why"], [astuple(claim) for claim in claims])
