"""A limit on calls a second, for each identity."""

MAX_IDENTITIES = 100_000


class RateLimiter:
    """Allows a second's worth in a burst. Keeps, for each, when its allowance is whole again."""

    def __init__(self, per_second: float) -> None:
        self._cost = 1 / per_second
        self._credit = max(1.0, self._cost) + 1e-9
        self._whole_at: dict[str, float] = {}

    def allow(self, identity: str, now: float) -> bool:
        whole_at = max(self._whole_at.get(identity, now), now) + self._cost
        if whole_at - now > self._credit:
            return False
        if len(self._whole_at) >= MAX_IDENTITIES:
            self._whole_at = {key: at for key, at in self._whole_at.items() if at > now}
        self._whole_at[identity] = whole_at
        return True
