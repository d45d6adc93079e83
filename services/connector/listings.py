"""What devices offer. A fleet has few kinds of firmware, so each list is checked and kept once."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from functools import partial

import msgspec
from msgspec import Raw

from trunkline.core import intake, jsonrpc
from trunkline.core.arguments import Schema
from trunkline.core.catalogue import Offer, listing_key
from trunkline.core.entries import Entry, Listing
from trunkline.core.jsonrpc import Fields
from trunkline.core.quirks import BASIC, Dialect
from trunkline.core.session.survey import make_listing

MAX_TOOLS = 1024  # Of one device.
MAX_DEVICE_BYTES = 2 * 2**20  # Of one device's lists.
MAX_FLEET_BYTES = 256 * 2**20  # Of all the distinct lists.
MAX_SPARES, MAX_SPARE_BYTES = 256, 16 * 2**20

Lists = tuple[tuple[str, bytes], ...]  # Each list method, with its items as a JSON array.

_decode_items = msgspec.json.Decoder(list[Raw]).decode


class Stock(Offer):
    """One listing, and the validators of its tools."""

    def __init__(self, listing: Listing, source: Hashable, lists: Lists = ()) -> None:
        super().__init__(listing)
        self.source, self.lists = source, lists
        self.digest = listing.digest()
        self.size = len(listing.hello) + sum(len(items) for _, items in lists)
        self.users = 0
        self.schemas: dict[str, Schema] = {}

    def compile(self, tool: str) -> Schema | None:
        """The tool's schema, which is then in `schemas`. None if there is no such tool."""
        if tool not in self.tools:
            return None
        schema = self.schemas[tool] = Schema(bytes(self.tools[tool]["inputSchema"]))
        return schema


class Listings:
    """A stock is in the catalogue from the first `take` or `adopt` to the last `release`."""

    def __init__(self, publish: Callable[[str, Entry | None], object]) -> None:
        self._publish = publish
        self._stocks: dict[Hashable, Stock] = {}
        self._digests: Counter[str] = Counter()
        self._bytes = 0
        # Released of late. A returning fleet takes and releases each stock once for every device.
        self._spares: dict[Hashable, Stock] = {}

    def take(self, lists: Lists, hello: bytes = b"{}", dialect: Dialect = BASIC) -> Stock:
        """Raises ValueError if the lists are past a limit."""
        source = lists, hello, dialect
        stock = self._stocks.get(source)
        if stock is None:
            size = len(hello) + sum(len(items) for _, items in lists)
            if size > MAX_DEVICE_BYTES:
                raise ValueError(f"its lists are larger than {MAX_DEVICE_BYTES >> 20} MiB")
            if self._bytes + size > MAX_FLEET_BYTES:
                raise ValueError(f"the fleet's lists are larger than {MAX_FLEET_BYTES >> 20} MiB")
            try:
                spare = self._spares.pop(source, None)
                stock = spare or Stock(_admit(lists, hello, dialect), source, lists)
            except RecursionError:
                raise ValueError("its lists are nested too deeply") from None
        return self._hold(stock)

    def adopt(self, digest: str, listing: Listing) -> Stock:
        """Take a listing that has been in the catalogue before."""
        return self._hold(self._stocks.get(digest) or Stock(listing, digest))

    def release(self, stock: Stock | None) -> None:
        if stock is None:
            return
        stock.users -= 1
        if not stock.users:
            del self._stocks[stock.source]
            self._bytes -= stock.size
            self._digests[stock.digest] -= 1
            if not self._digests[stock.digest]:
                del self._digests[stock.digest]
                self._publish(listing_key(stock.digest), None)
            if stock.lists:
                self._keep_spare(stock)

    def _keep_spare(self, stock: Stock) -> None:
        spares = self._spares
        spares[stock.source] = stock
        while len(spares) > MAX_SPARES or sum(s.size for s in spares.values()) > MAX_SPARE_BYTES:
            del spares[next(iter(spares))]

    def _hold(self, stock: Stock) -> Stock:
        if not stock.users:
            self._stocks[stock.source] = stock
            self._bytes += stock.size
            self._digests[stock.digest] += 1
            self._publish(listing_key(stock.digest), stock.listing)
        stock.users += 1
        return stock


def _admit(lists: Lists, hello: bytes, dialect: Dialect) -> Listing:
    items = {method: _decode_items(encoded) for method, encoded in lists}
    count = len(items.get("tools/list", ()))
    if count > MAX_TOOLS:
        raise ValueError(f"it has more than {MAX_TOOLS} tools")
    return make_listing(jsonrpc.decode_fields(hello), items, partial(_check_tool, dialect, count))


def _check_tool(dialect: Dialect, count: int, tool: Fields) -> Iterator[str]:
    yield from intake.check_tool(tool)
    dialect.check_tool(tool, count)
    if Schema(bytes(tool["inputSchema"])).unchecked:
        yield "a pattern with lookaround or a back-reference is left for the device to check"
