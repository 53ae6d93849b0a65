"""A measurement beside its target, and how it is printed."""

from dataclasses import dataclass, field
from statistics import median


@dataclass(frozen=True)
class Figure:
    """With a `baseline`, the target is for the ratio to it; without, for the value itself."""

    name: str
    unit: str
    samples: list[float]
    target: float | None = None
    baseline: list[float] = field(default_factory=list)
    baseline_name: str = ""
    at_most: bool = False

    @property
    def score(self):
        return median(self.samples) / (median(self.baseline) if self.baseline else 1)

    @property
    def is_met(self):
        return self.target is None or (
            self.score <= self.target if self.at_most else self.score >= self.target
        )

    def cells(self):
        mark = "x" if self.baseline else f" {self.unit}"
        target = "" if self.target is None else f"{'at most ' if self.at_most else ''}{self.target:g}{mark}"
        return (
            self.name,
            f"{spread(self.samples)} {self.unit}",
            f"{self.baseline_name} {spread(self.baseline)}" if self.baseline else "",
            f"{short(self.score)}x" if self.baseline else "",
            target,
            "" if self.target is None else "met" if self.is_met else "MISSED",
        )


def short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(samples):
    """The median, with the lowest and the highest."""
    extremes = f" ({short(min(samples))} to {short(max(samples))})" if len(samples) > 1 else ""
    return short(median(samples)) + extremes


def fastest(peers):
    """The samples and the name of the peer with the highest median."""
    name = max(peers, key=lambda each: median(peers[each]))
    return {"baseline": peers[name], "baseline_name": name}


HEADER = "| workload | wakegate | compared with | ratio | target | |\n|---|---|---|---|---|---|"


def row(figure):
    return "| " + " | ".join(figure.cells()) + " |"
