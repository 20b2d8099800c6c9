"""The stored responses of one caller, and the history that a request builds from them."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from serve_app.api.auth.keys import Identity
from serve_app.api.http.validation import validate
from serve_app.api.responses import schema
from serve_app.api.responses.record_format import pack_record, unpack_record
from serve_app.conversation import JsonObject
from serve_app.errors import InvalidRequest, NotFound, PreviousResponseNotFound
from serve_app.store.entries import ResponseStore, StoredRecord
from serve_app.utils import thread_pool

T = TypeVar("T")


class Archive:
    def __init__(self, store: ResponseStore, identity: Identity) -> None:
        self._store = store
        self._identity = identity

    async def save(self, response: JsonObject, history: list[schema.InputItem]) -> None:
        record, item_ids = await thread_pool.run(pack_record, response, history)
        await self._store.put(self._identity.owner, record, item_ids)

    async def load(self, response_id: str) -> JsonObject:
        """Returns the response under "response", and the items that it was given under "input"."""
        record = await self._under_any_owner(self._store.get, response_id)
        stored = await _opened(record)
        if stored is None:
            raise NotFound(f"There is no stored response {response_id[:100]!r}.")
        return stored

    async def delete(self, response_id: str) -> None:
        if not await self._under_any_owner(self._store.delete, response_id):
            raise NotFound(f"There is no stored response {response_id[:100]!r}.")

    async def history_of(self, request: schema.InputTokensRequest) -> list[schema.InputItem]:
        """The previous response's items, then the request's own, with references replaced by what they name."""
        earlier = await self._earlier_items(request.previous_response_id)
        referred_to = await self._items_referred_to(request, earlier)
        validated = await thread_pool.run(_validated, [*earlier, *referred_to.values()])
        history = validated[: len(earlier)]
        by_id = dict(zip(referred_to, validated[len(earlier) :], strict=True))
        for item in request.input:
            if isinstance(item, schema.ReferenceItem):
                history.append(by_id[item.id])
            else:
                history.append(item)
        return history

    async def _earlier_items(self, previous_response_id: str | None) -> list[JsonObject]:
        if not previous_response_id:
            return []
        try:
            return _items(await self.load(previous_response_id))
        except NotFound:
            message = f"Previous response with id {previous_response_id[:100]!r} not found."
            raise PreviousResponseNotFound(message, "previous_response_id") from None

    async def _items_referred_to(
        self, request: schema.InputTokensRequest, earlier: list[JsonObject]
    ) -> dict[str, JsonObject]:
        known = {item["id"]: item for item in earlier}
        ids = [item.id for item in request.input if isinstance(item, schema.ReferenceItem)]
        for id in ids:
            if id not in known:
                known |= await self._neighbours(id)
        return {id: known[id] for id in ids}

    async def _neighbours(self, item_id: str) -> dict[str, JsonObject]:
        """The items of the response that holds this one. Later references are likely to name them too."""
        record = await self._under_any_owner(self._store.find, item_id)
        stored = await _opened(record)
        if stored is None:
            raise InvalidRequest(f"input: there is no stored item {item_id[:100]!r}.", "input")
        return {item["id"]: item for item in _items(stored)}

    async def _under_any_owner(self, action: Callable[[str, str], Awaitable[T]], id: str) -> T:
        """A named caller also owns what its keys stored before the keys file listed them under that name."""
        identity = self._identity
        result = await action(identity.owner, id)
        if result or not identity.former_owners:
            return result
        for owner in await self._store.link(identity.owner, identity.former_owners):
            result = await action(owner, id)
            if result:
                break
        return result


async def _opened(record: StoredRecord | None) -> JsonObject | None:
    if record is None:
        return None
    thread_pool.weigh(record.whole_size(()))
    return await thread_pool.run(unpack_record, record)


def _items(stored: JsonObject) -> list[JsonObject]:
    return [*stored["input"], *stored["response"]["output"]]


def _validated(items: list[JsonObject]) -> list[schema.InputItem]:
    return validate(schema.History, {"input": items}).input
