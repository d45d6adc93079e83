"""Holds what each caller was told against what each server wrote down."""

from tests.chaos.faults import BEYOND, DIRECT, ENTRY, parts
from tests.chaos.load import PATIENT

# Clients and servers read the clock in their own processes, which may have to wait for a core.
SLACK = 0.5
ANSWER_GRACE = 0.4  # Past a deadline, the gateway waits this long to learn the true outcome.

PROMISES = {
    "wrong": "wrong or crossed replies",
    "twice": "calls run twice",
    "late": "calls handed on after their deadline or reported failure",
    "untrue": "calls that ran, though not sent",
    "unanswered": "calls not answered by their deadline",
    "harmed": "calls harmed by a fault that was not on their path",
}


def judge(call, runs, faults):
    """The keys of the promises that were broken. `runs` holds (server, time)."""
    end = max([call.ended, *(when for _, when in runs)])
    used = parts(call.path)
    met = [f for f in faults if f.part in used and f.began <= end and call.sent <= f.recovered]
    # A call's clock starts when the gateway reads it, and a frozen process answers nothing.
    entry = used if call.path == DIRECT else ENTRY[call.front]
    start = max([call.sent, *(f.ended for f in met if f.part in entry)])
    deadline = start + (PATIENT if call.path == DIRECT else call.timeout)

    expected = f"{call.server} ran {call.tag}"
    if (
        call.outcome == "odd"
        or any(server != call.server for server, _ in runs)
        or (call.outcome == "ok" and (call.text != expected or not runs))
    ):
        yield "wrong"
    if len(runs) > 1:
        yield "twice"
    if runs and call.outcome in ("not_sent", "unsent"):
        yield "untrue"
    if runs and call.path != DIRECT:
        limit = call.ended if call.outcome == "unknown" else deadline  # Reported by its deadline.
        held = [f.ended for f in met if f.part in BEYOND[call.server]]
        if runs[0][1] > max([limit, *held]) + SLACK:
            yield "late"
    if call.outcome != "unsent" and call.ended > deadline + ANSWER_GRACE + SLACK:
        yield "unanswered"
    timed_out = call.timeout < PATIENT and call.ended - call.sent >= call.timeout
    if call.outcome != "ok" and not met and not timed_out:
        yield "harmed"
