"""Which adapters a running model has, and how that may change."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from serve_app.checkpoints.adapter import Adapter
from serve_app.errors import StartupError

_VERSION_LENGTH = 12


@dataclass(frozen=True)
class AdapterVersion:
    name: str
    source: str  # where it came from, for people to read
    digest: str = ""  # Empty for one from the setting `adapters`, which has only one version.

    @classmethod
    def of(cls, adapter: Adapter, digest: str = "") -> "AdapterVersion":
        repository = adapter.repository
        source = "@".join(filter(None, [repository.location, repository.revision]))
        return cls(adapter.name, source, digest)

    @property
    def version(self) -> str:
        return self.digest[:_VERSION_LENGTH]

    @property
    def key(self) -> str:
        """What a job calls it. No two versions have the same one, so they never share a cached prefix."""
        return f"{self.name}@{self.version}" if self.digest else self.name


@dataclass(frozen=True)
class AdapterSet:
    """An engine holds them all. New requests get only those that are `serving`."""

    serving: tuple[AdapterVersion, ...] = ()
    standby: tuple[AdapterVersion, ...] = ()  # about to serve, or replaced while a reply was using them

    @classmethod
    def of(cls, adapters: Iterable[Adapter]) -> "AdapterSet":
        return cls(tuple(map(AdapterVersion.of, adapters)))

    @property
    def held(self) -> dict[str, AdapterVersion]:
        return {version.key: version for version in (*self.serving, *self.standby)}

    def named(self, name: str) -> AdapterVersion | None:
        return next((version for version in self.serving if version.name.casefold() == name.casefold()), None)

    def require_room(self, name: str, max_adapters: int) -> None:
        require_changeable(max_adapters)
        if len(self.serving) >= max_adapters and not self.named(name):
            names = ", ".join(version.name for version in self.serving)
            raise StartupError(f"there is no room for {name}: max_adapters is {max_adapters}. Unload one of {names}")

    def has_slot_for(self, version: AdapterVersion, max_adapters: int) -> bool:
        return len({*self.held, version.key}) <= slot_count(max_adapters)

    def staging(self, version: AdapterVersion) -> "AdapterSet":
        if version.key in self.held:
            return self
        return replace(self, standby=(*self.standby, version))

    def serving_with(self, version: AdapterVersion) -> "AdapterSet":
        """The version that had its name goes on standby."""
        others = self.without(version.name) if self.named(version.name) else self
        return AdapterSet((*others.serving, version), tuple(each for each in others.standby if each.key != version.key))

    def without(self, name: str) -> "AdapterSet":
        leaving = self.named(name)
        if leaving is None:
            names = ", ".join(version.name for version in self.serving) or "none"
            raise StartupError(f"there is no adapter {name!r}. The model has: {names}")
        return AdapterSet(tuple(each for each in self.serving if each != leaving), (*self.standby, leaving))

    def keeping(self, keys_in_use: Collection[str]) -> "AdapterSet":
        return replace(self, standby=tuple(version for version in self.standby if version.key in keys_in_use))


def slot_count(max_adapters: int) -> int:
    """One is spare, since a new version must be in place while replies still use the old one."""
    return max_adapters + 1 if max_adapters else 0


def require_changeable(max_adapters: int) -> None:
    if not max_adapters:
        raise StartupError("adapters can change only where room was kept for them. Start again with max_adapters set")
