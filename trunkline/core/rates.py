"""Limits for each identity: on its calls a second, and on its share of a process's time."""

MAX_IDENTITIES = 100_000


class Debts:
    """Seconds that each identity owes, which pass with the time."""

    def __init__(self) -> None:
        self._paid_at: dict[str, float] = {}

    def owed(self, identity: str, now: float) -> float:
        return max(self._paid_at.get(identity, now) - now, 0.0)

    def add(self, identity: str, now: float, seconds: float) -> None:
        if len(self._paid_at) >= MAX_IDENTITIES:
            self._paid_at = {key: at for key, at in self._paid_at.items() if at > now}
        self._paid_at[identity] = now + self.owed(identity, now) + seconds


class RateLimiter:
    """Allows a second's worth in a burst."""

    def __init__(self, per_second: float) -> None:
        self._cost = 1 / per_second
        self._credit = max(1.0, self._cost) + 1e-9
        self._debts = Debts()

    def allow(self, identity: str, now: float) -> bool:
        if self._debts.owed(identity, now) + self._cost > self._credit:
            return False
        self._debts.add(identity, now, self._cost)
        return True
