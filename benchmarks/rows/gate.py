"""What the gate and the rules cost."""

from collections.abc import Iterator
from functools import partial

from benchmarks.bench import CONNECTIONS, Bench, Contestant
from benchmarks.echo.fleet import device_type
from benchmarks.load.transports import MqttLane, connects
from benchmarks.load.work import Echoes
from benchmarks.results import Figure, at_most

PACKETS_A_CALL = 4  # The request and the reply each pass the gate to the broker, and from it.
_MISSES = (
    "clientid = 'panel-{n}'",
    "regex_match(clientid, '^site{n}-[0-9]+$') and keepalive > 10",
    "mcp_meta.app = 'app-{n}' or nth(1, split(clientid, '-')) = 'team{n}'",
    "lower(clientid) IN ('a{n}', 'b{n}', 'c{n}')",
)


def gate(bench: Bench) -> Iterator[Figure]:
    """32 MQTT clients to a device: the gate's own CPU time for each packet that it relays."""
    name = device_type(0)
    rules = [{"condition": "select *", "rbac": [{"server_name": name, "role_name": "user"}]}]
    rbac = bench.trunkline({"mcp_client_rbac": {"load_file": "rbac.json"}}, {"rbac.json": rules})
    contestants = []
    for label, gateway in ("without RBAC", bench.trunkline({})), ("with RBAC", rbac):
        bench.counterpart("fleet", 1, port=gateway.mqtt_port)
        lanes = bench.lanes(partial(MqttLane, gateway.mqtt_port, name))
        contestants.append(bench.contestant(gateway, lanes, Echoes([("echo", {})]), label))
    for series, bound in zip(bench.contest(contestants), (15, 30), strict=True):
        costs = [run.cpu_by_process["gate"] / PACKETS_A_CALL for run in series.runs]
        label = series.name.partition(", ")[2]
        yield Figure(f"Gate, CPU a packet, {label}", "µs", costs, at_most(bound))


def connect(bench: Bench) -> Iterator[Figure]:
    """Connections to the gate (here, a call is a CONNECT), where only the last rule matches."""
    kinds = {
        "one rule": [],
        "1,000 plain rules": [_MISSES[0].format(n=n) for n in range(999)],
        "1,000 rules with functions": [_MISSES[n % len(_MISSES)].format(n=n) for n in range(999)],
    }
    alone, together = [], []
    for label, conditions in kinds.items():
        rules = [
            {"condition": f"select * where {condition}", "server_name_filters": ["home/#"]}
            for condition in (*conditions, "keepalive > 0")
        ]
        config = {"broker_suggested_server_name_filters": {"load_file": "filters.json"}}
        gateway = bench.trunkline(config, {"filters.json": rules})
        load = partial(connects, gateway.mqtt_port)
        alone.append(Contestant(label, gateway, partial(load, 1)))
        name = f"{label}, {CONNECTIONS} at once"
        together.append(Contestant(name, gateway, partial(load, CONNECTIONS)))
    one, *others = bench.contest(alone)
    for many in others:
        added = [slow.p50 - fast.p50 for slow, fast in zip(many.runs, one.runs, strict=True)]
        yield Figure(f"Time added to a connect by {many.name}", "ms", added, at_most(1))
    for series in bench.contest(together[::2]):
        yield Figure(f"Connects, {series.name}", "a second", series.values("rate"))
