"""The connector's logic that needs no broker."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trunkline.core import jsonrpc, presence, quirks
from trunkline.core.arguments import Invalid, Schema
from trunkline.core.catalogue import Catalogue
from trunkline.core.entries import Listing
from trunkline.core.gate import packets
from trunkline.core.settings import Settings
from trunkline.core.settings.kinds import SettingError
from trunkline.services.connector import engine, listings
from trunkline.services.connector.roster import Roster
from trunkline.services.connector.surveys import Surveys

PERCENT = {"type": "object", "properties": {"percent": {"type": "number", "maximum": 100}}}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["name", "inputSchema", "properties", "$ref", "items", "meta", "a"]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=12,
)


def schema(value):
    return Schema(json.dumps(value).encode())


def test_valid_arguments_keep_their_bytes():
    spelt = b'{ "percent": 1.10, "note": "a:b \\u00e9", "big": 12345678901234567890123 }'
    assert schema(PERCENT).check(spelt) is spelt


def test_an_error_names_each_argument_and_its_rule():
    wanted = PERCENT | {"required": ["room"]}
    with pytest.raises(Invalid) as caught:
        schema(wanted).check(b'{"percent":500}')
    assert "percent: 500 is greater than the maximum of 100" in str(caught.value)
    assert '"room" is a required property' in str(caught.value)


@pytest.mark.parametrize(
    "spelt",
    [
        b'{"percent":900,"percent":5}',
        b'{"percent":900,"\\u0070ercent":5}',
        b'{"percent":900,"percent":5,"pad":"\\u003a"}',
        b'{"in":{"percent":900,"percent":5}}',
    ],
)
def test_of_a_repeated_key_only_the_checked_value_is_sent(spelt):
    assert b"900" not in schema(PERCENT).check(spelt)


@pytest.mark.parametrize(
    "spelt",
    [
        b'{"PERCENT":900}',
        b'{"Percent":900,"percent":5}',
        b'{"percent\\u0000":900}',
        b'{"steps":[{"Percent":900}]}',
    ],
)
def test_a_key_that_firmware_could_take_for_a_declared_one_is_refused(spelt):
    steps = {"steps": {"type": "array", "items": {"$ref": "#/$defs/step"}}}
    nested = {"allOf": [PERCENT], "properties": steps, "$defs": {"step": PERCENT}}
    with pytest.raises(Invalid, match="write 'percent'"):
        schema(nested).check(spelt)


def test_free_keys_elsewhere_may_be_spelt_in_any_way():
    assert schema(PERCENT).check(b'{"headers":{"Percent":900}}')


def test_a_schema_cannot_fetch():
    with pytest.raises(ValueError, match="not valid"):
        schema({"properties": {"a": {"$ref": "file:///nonexistent.json"}}})


def test_patterns_cannot_spin():
    patterns = {"a": {"pattern": "^(a+)+$"}, "b": {"pattern": "^(?=(a+)+b)"}}
    checker = schema({"properties": patterns})
    with pytest.raises(Invalid):
        checker.check(b'{"a":"%b!"}' % (b"a" * 5000))
    assert checker.unchecked == ["^(?=(a+)+b)"]
    assert checker.check(b'{"b":"%b"}' % (b"a" * 5000))


def chain(length, spell="#/$defs/a{}", wrap=lambda reference: reference):
    """Definitions that each apply the next to the same value. The last takes only strings."""
    links = {
        f"a{n}": {"$anchor": f"a{n}"} | wrap({"$ref": spell.format(n + 1)}) for n in range(length)
    }
    last = {f"a{length}": {"$anchor": f"a{length}", "type": "string"}}
    return {"$defs": links | last, "$ref": "#/$defs/a0"}


SPELLINGS = pytest.mark.parametrize("spell", ["#/$defs/a{}", "#a{}", "#/%24defs/a{}"])


@SPELLINGS
def test_references_cannot_multiply_the_work(spell):
    def double(reference):
        return {"anyOf": [reference] * 2}

    with pytest.raises(Invalid):
        schema(chain(11, spell, double)).check(b"{}")
    with pytest.raises(ValueError, match="over 25000 subschemas"):
        schema(chain(14, spell, double))


@SPELLINGS
def test_a_chain_of_references_is_bounded(spell):
    with pytest.raises(Invalid):
        schema(chain(30, spell)).check(b"{}")
    for too_long in chain(31, spell), {"properties": {"a": {"$id": "a"} | chain(31, spell)}}:
        with pytest.raises(ValueError, match="over 32 deep"):
            schema(too_long)


@pytest.mark.parametrize(
    "way_in",
    [
        {"not": {"$ref": "#/$defs/a0"}},
        {"dependentSchemas": {"a": {"$ref": "#/$defs/a0"}}},
        {"if": {"$dynamicRef": "#a0"}},
        {"$id": "http://example.test/me", "allOf": [{"$ref": "me#a0"}]},
    ],
)
def test_every_way_into_a_chain_counts(way_in):
    with pytest.raises(ValueError, match="over 32 deep"):
        schema({"$defs": chain(30)["$defs"]} | way_in)


@pytest.mark.parametrize("key", ["~~0", "~~1", "~%7E0", "~"])
def test_a_pointer_that_resolvers_read_differently_is_refused(key):
    with pytest.raises(ValueError, match="ambiguous"):
        schema({"$defs": {key: {}}, "$ref": f"#/$defs/{key}"})


def test_evaluating_again_cannot_multiply_the_work():
    nested, arguments = {}, {}
    for _ in range(30):
        nested = {"anyOf": [{"properties": {"a": nested}}], "unevaluatedProperties": False}
        arguments = {"a": arguments}
    assert schema(nested).check(b'{"a":{"a":{}}}')
    with pytest.raises(Invalid, match="too deep"):
        schema(nested).check(json.dumps(arguments).encode())
    with pytest.raises(ValueError, match="over 25000 subschemas"):
        schema(chain(12, wrap=lambda reference: reference | {"unevaluatedItems": False}))


def test_many_values_and_many_subschemas_together_are_refused():
    choices = {"anyOf": [{"const": n} for n in range(5000)]}
    checker = schema({"properties": {"a": {"items": choices}}})
    assert checker.check(json.dumps({"a": [1] * 9000, "text": "," * 10**6}).encode())
    with pytest.raises(Invalid, match="too large"):
        checker.check(json.dumps({"a": [1] * 10_000}).encode())


def test_a_circle_on_one_value_is_refused():
    pets = {"Pet": {"oneOf": [{"$ref": "#/$defs/Cat"}]}, "Cat": {"$ref": "#/$defs/Pet"}}
    with pytest.raises(ValueError, match="circle"):
        schema({"$defs": pets})


@pytest.mark.parametrize(
    "brought",
    [
        {"properties": {"next": {"id": "Next", "anyOf": [{"$ref": "#"}, {"type": "null"}]}}},
        {"items": {"$ref": "#"}, "examples": [{"id": f"u{n}"} for n in range(100)]},
        {"items": {"$ref": "#"}, "properties": {f"p{n}": {"$id": f"T{n}"} for n in range(100)}},
    ],
)
def test_what_generators_write_is_taken(brought):
    assert schema(brought).check(b"{}") == b"{}"


def test_a_long_run_of_references_does_not_hide_why_arguments_are_refused():
    links = {f"{n}": {"properties": {"a": {"$ref": f"#/$defs/{n + 1}"}}} for n in range(1200)}
    with pytest.raises(Invalid, match="do not match"):
        schema({"$defs": links | {"1200": {}}, "$ref": "#/$defs/0", "required": ["b"]}).check(b"{}")


def test_a_recursive_schema_follows_arguments_only_so_far():
    tree = schema({"additionalProperties": {"$ref": "#"}, "type": ["object", "null"]})
    assert tree.check(b'{"a":' * 64 + b"null" + b"}" * 64)
    with pytest.raises(Invalid, match="nested more than 64"):
        tree.check(b'{"a":' * 65 + b"null" + b"}" * 65)


def test_older_drafts_are_read():
    draft4 = schema({"properties": {"a": {"minimum": 1, "exclusiveMinimum": True}}})
    assert draft4.check(b'{"a":2}')
    with pytest.raises(Invalid):
        draft4.check(b'{"a":1}')


def test_esp32_arguments_are_scalars_in_schema_order():
    declared = {"properties": {"b": {}, "a": {}}}
    assert quirks.ESP32.arguments(b'{"a":1.50,"b":true}', declared) == (
        b'{"kwargs":{"b":true,"a":1.50}}'
    )
    for spelt in b'{"a":1}', b'{"a":1,"b":2,"c":3}', b'{"a":[],"b":1}', b'{"a":"\\u0000","b":1}':
        with pytest.raises(Invalid):
            quirks.ESP32.arguments(spelt, declared)


@pytest.mark.parametrize(
    ("version", "number", "declared", "dialect"),
    [
        ("2024-11-05", "0.0.1", ["tools"], quirks.STOCK_ESP32),
        ("2024-11-05", "0.0.1-fixed", ["tools"], quirks.ESP32),
        ("2024-11-05", "0.0.1", ["tools", "logging"], quirks.DATED),
        ("2025-03-26", "0.0.1", ["tools"], quirks.BASIC),
        ("2025-06-18", "0.0.1", ["tools"], quirks.FULL),
    ],
)
def test_dialects_are_told_from_the_handshake(version, number, declared, dialect):
    hello = {
        "serverInfo": jsonrpc.raw({"name": "mcp", "version": number}),
        "capabilities": jsonrpc.raw({name: {} for name in declared}),
    }
    assert quirks.identify(version, hello) is dialect


def announcement(tools):
    params = jsonrpc.encode({"meta": {"tools": tools, "room": "hall"}})
    return presence.read(jsonrpc.notification(presence.ONLINE, params))


@given(JSON, st.lists(JSON, max_size=3), JSON)
def test_any_presence_is_read_or_refused_with_a_cause(params, tools, declared):
    roster = Roster(lambda *_: None, Catalogue(Settings()))
    tools.append({"name": "x", "inputSchema": {"properties": {"a": declared}}})
    record = roster.announce(("d", "t"), announcement(tools), 0)
    for name in record.stock.tools:
        assert record.stock.compile(name)
    try:
        said = presence.read(jsonrpc.notification(presence.ONLINE, jsonrpc.encode(params)))
    except ValueError as error:
        assert str(error)
    else:
        assert isinstance(json.loads(said.meta), dict)


def test_a_listing_is_checked_once_and_published_around_its_users(monkeypatch):
    events, intakes, admit = [], [], listings._admit
    monkeypatch.setattr(listings, "_admit", lambda *args: intakes.append(1) or admit(*args))
    roster = Roster(lambda key, entry: events.append((key, entry)), Catalogue(Settings()))
    for device in "a", "b", "a":
        roster.announce((device, "t"), announcement([{"name": "on"}]), 0)
    roster.remove(("a", "t"))
    roster.remove(("b", "t"))
    assert len(intakes) == 1
    assert isinstance(events[0][1], Listing) and events[-1] == (events[0][0], None)
    assert not any(key.startswith("listing/") for key, _ in events[1:-1])


def test_too_many_tools_are_refused():
    roster = Roster(lambda *_: None, Catalogue(Settings()))
    many = [{"name": f"t{n}"} for n in range(listings.MAX_TOOLS + 1)]
    with pytest.raises(ValueError, match="more than 1024 tools"):
        roster.announce(("d", "t"), announcement(many), 0)
    assert not roster.records


def test_lists_that_are_nested_too_deeply_are_refused():
    with pytest.raises(ValueError, match="nested too deeply"):
        listings.Listings(lambda *_: None).take((("tools/list", b"[" * 10**6 + b"]" * 10**6),))


def test_surveys_keep_their_rate_and_start_with_the_newest_of_each_type():
    class Timers:
        now, due = 0.0, None

        def later(self, seconds, callback):
            self.due = self.now + seconds, callback

    timers, asked = Timers(), []
    surveys = Surveys(
        timers, 100, lambda key: asked.append((timers.now, key)) or True, lambda: False
    )
    for number in range(300):
        key = f"d{number}", "lamp" if number else "door"
        surveys.want(key)
        surveys.nominate(key, 1000 if number == 7 else number)
    while timers.due:
        (timers.now, callback), timers.due = timers.due, None
        callback()
    assert [key for _, key in asked[:2]] == [("d0", "door"), ("d7", "lamp")]
    assert len({key for _, key in asked}) == len(asked) == 300
    assert asked[-1][0] == pytest.approx(3.0, abs=0.1)


def test_the_private_api_of_paho_is_as_the_engine_expects():
    written, acknowledged = [], []
    client = engine.Engine("me", lambda packet: written.append(bytes(packet)))
    client.on_publish = lambda _, __, mid, reason, ___: acknowledged.append((mid, reason.value))
    assert client.take(b"\x20\x03\0\0\0", 2) and client.is_connected()
    client.send(b"a/b", b"hello", engine.expiring("mcp-client", "me", 59))
    message = packets.read_publish(written[0], *packets.read_head(written[0], 2))
    assert (message.first, message.payload) == (packets.PUBLISH, b"hello")
    assert engine.received(message.properties) == (
        59,
        {"MCP-COMPONENT-TYPE": "mcp-client", "MCP-MQTT-CLIENT-ID": "me"},
    )
    ids = [client.publish("a", b"", 1, False, engine.NO_PROPERTIES).mid for _ in range(50)]
    client.ping()
    assert len(written) == 52 and written[-1] == packets.PING
    assert client.take(b"\x40\x03%b\x10" % ids[0].to_bytes(2), 2)
    assert acknowledged == [(ids[0], 0x10)] and len(written) == 52
    assert not client.take(b"\x90\x01\0", 2)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"broker_url": ("http://user:hunter2@host",)}, "broker_url"),
        ({"broker_url": ()}, "broker_url"),
        ({"cluster_secret": "0123456789abcdef" * 2}, "cluster_secret"),
        ({"broker_url": ("mqtt://host",), "broker_cafile": "ca.pem"}, "broker_cafile"),
        ({"broker_topic_prefix": "a/#"}, "broker_topic_prefix"),
        ({"device_name_filters": ("a/#/b",)}, "device_name_filters"),
        ({"device_max_calls": 0}, "device_max_calls"),
    ],
)
def test_bad_settings_are_named(values, key):
    with pytest.raises(SettingError) as caught:
        Settings(**values).check()
    assert caught.value.key == key and "hunter2" not in str(caught.value)


def test_a_list_that_was_just_released_is_not_checked_again():
    stocks = listings.Listings(lambda *_: None)

    def take_and_release(name):
        stock = stocks.take((("tools/list", b'[{"name":"%d"}]' % name),))
        stocks.release(stock)
        return stock

    first = take_and_release(0)
    assert take_and_release(0) is first
    for name in range(1, listings.MAX_SPARES + 1):
        take_and_release(name)
    assert take_and_release(0) is not first
