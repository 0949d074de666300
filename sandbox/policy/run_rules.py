"""A run's network rules together with what surrounds them: --observe, and the system policy."""

from collections.abc import Callable, Iterable, Sequence

from sandbox.policy.matcher import RuleIndex, Rules, Verdict
from sandbox.policy.rules import Rule, is_public_host


class _Everything(RuleIndex):
    """Allows every host, port and request."""

    def __init__(self) -> None:
        super().__init__(())

    def for_host(self, host: str) -> list[Rule]:
        return [Rule("*")]

    def for_port(self, host: str, port: int) -> list[Rule]:
        return [Rule("*")]

    def for_request(self, host: str, port: int, method: str, path: str) -> Rule:
        return Rule("*")


_EVERYTHING, _NOTHING = _Everything(), RuleIndex(())


class RunRules(Rules):
    """Looks again at what the rules refuse: --observe may let it through, or the system policy may be the cause.

    `deny` must include `system_deny`. A `system_allow` of None is no bound.
    """

    def __init__(
        self,
        allow: Iterable[str],
        deny: Iterable[str] = (),
        tunnel: Iterable[str] = (),
        *,
        observe: bool = False,
        system_allow: Sequence[str] | None = None,
        system_deny: Sequence[str] = (),
    ) -> None:
        super().__init__(allow, deny, tunnel)
        self._observe = observe
        self.system_allow = _EVERYTHING if system_allow is None else RuleIndex(system_allow)
        self._system = self.with_lists(self.system_allow, RuleIndex(system_deny, broad=True))

    @property
    def listed(self) -> Rules:
        """The run's rules alone."""
        return self.with_lists(self.allow, self.deny)

    def lookup(self, host: str) -> Verdict:
        return self._decide(lambda rules: rules.lookup(host), host, None, "this host")

    def connection(self, host: str, port: int) -> Verdict:
        return self._decide(lambda rules: rules.connection(host, port), host, port, "this host")

    def uninspected(self, host: str, port: int, has_addons: bool = False) -> Verdict:
        what = "traffic to this host that is not inspected"
        return self._decide(lambda rules: rules.uninspected(host, port, has_addons), host, port, what)

    def request(self, host: str, port: int, method: str, path: str) -> Verdict:
        return self._decide(lambda rules: rules.request(host, port, method, path), host, port, "this request")

    def address(
        self, host: str, port: int, address: str, *, fixed: bool = False, own: bool = False
    ) -> Verdict:
        """Observing has no part in this, so an observed host reaches no more than one that a wildcard allows."""
        verdict = super().address(host, port, address, fixed=fixed, own=own)
        if verdict.allowed or self._system.address(host, port, address, fixed=True).allowed:
            return verdict
        return verdict._replace(ceiling=True)

    def _decide(self, ask: Callable[[Rules], Verdict], host: str, port: int | None, what: str) -> Verdict:
        if (verdict := ask(self.listed)).allowed:
            return verdict
        # Some traffic is refused under any rules, such as what is not HTTP on port 443.
        if not (system := ask(self._system)).allowed and ask(self.with_lists(_EVERYTHING, _NOTHING)).allowed:
            if verdict.fix:  # No flag would help.
                verdict = (
                    system if system.rule else Verdict(False, f"the system's policy does not allow {what}")
                )
            return verdict._replace(ceiling=True)
        # Like `*`, observing opens no port of localhost or of a private address that a rule does not name.
        if not (self._observe and (is_public_host(host) or (port and self.allow.for_port(host, port)))):
            return verdict
        # The first refusal may have come before the deny rules for methods and paths were tried.
        if not (unlisted := ask(self.with_lists(_EVERYTHING, self.deny))).allowed:
            return unlisted
        if not system.allowed:
            return system
        return Verdict(True, f"{verdict.reason}, but observed", fix=verdict.fix, observed=True)
