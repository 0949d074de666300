"""One line of the results."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    name: str
    ours: float
    against: str  # What it is compared with.
    reference: float
    unit: str
    target: float | None = None  # The bound on ours / reference.
    higher_is_better: bool = False

    @property
    def ratio(self) -> float:
        return self.ours / self.reference

    @property
    def met(self) -> bool:
        if self.target is None:
            return True
        return self.ratio >= self.target if self.higher_is_better else self.ratio <= self.target

    def __str__(self) -> str:
        bound = f"{'≥' if self.higher_is_better else '≤'} {self.target:g}" if self.target is not None else ""
        ours, reference = (
            f"{n:,.{0 if n >= 100 else 1 if n >= 10 else 2}f} {self.unit}"
            for n in (self.ours, self.reference)
        )
        verdict = bound + ("" if self.met else ", **missed**")
        return f"| {self.name} | {ours} | {self.against} | {reference} | {self.ratio:.2f} | {verdict} |"
