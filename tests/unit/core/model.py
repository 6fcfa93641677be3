"""The lifetime rules, written as plainly as they can be. It knows nothing of placement."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass(eq=False)
class Scope:
    id: int
    parent: "Scope | None"
    step: bool
    reclaim: bool


@dataclass(eq=False)
class Block:
    id: int
    address: int
    size: int
    framework: bool
    persistent: bool
    capture: int
    streams: list[int]
    scope: Scope | None = None
    fate: str = "live"
    owned: bool = True
    pins: int = 0
    views: int = 0
    kept: bool = False
    doomed: bool = False  # it was freed while pinned
    newborn: bool = False
    survivor: bool = False

    @property
    def counted(self):
        return -(-self.size // 256) * 256

    def overlaps(self, other, guard=0):
        latest_start = max(self.address, other.address - guard)
        return latest_start < min(self.address + self.size, other.address + other.size + guard)


@dataclass
class Model:
    blocks: list[Block] = field(default_factory=list)
    scopes: list[Scope] = field(default_factory=list)
    captures: set[int] = field(default_factory=set)  # not yet released
    events: Counter = field(default_factory=Counter)

    @property
    def live(self):
        return [each for each in self.blocks if each.fate == "live"]

    def counters(self):
        live = self.live
        return {
            "live_bytes": sum(each.counted for each in live),
            "live_blocks": len(live),
            "pinned_bytes": sum(each.counted for each in live if each.pins),
            "survivors": sum(each.survivor for each in live),
            "survivor_bytes": sum(each.counted for each in live if each.survivor),
            "allocations": len(self.blocks),
            **{name: self.events[name] for name in ("step", "stale_frees", "peak_live_bytes")},
        }

    def add(self, block, scope):
        self.blocks.append(block)
        self._place(block, scope)
        peak = max(self.events["peak_live_bytes"], self.counters()["live_bytes"])
        self.events["peak_live_bytes"] = peak

    def _place(self, block, scope):
        while block.framework and scope and not scope.reclaim:
            scope = scope.parent
        block.scope = None if block.persistent else scope
        block.newborn = block.framework and not (block.persistent or scope)

    def free(self, block, fate="freed"):
        if block.fate != "live":
            self.events["stale_frees"] += 1
        elif block.pins:
            block.doomed = True
        else:
            block.fate = fate

    def drop(self, block):
        if block.framework or block.fate == "live":
            self.free(block, "dropped")
        block.owned = block.framework = False

    def unpin(self, block):
        block.pins -= 1
        if block.doomed and not block.pins:
            block.fate = "freed"

    def persist(self, block):
        block.persistent, block.scope, block.newborn = True, None, False

    def enter(self, scope):
        self.scopes.append(scope)
        if scope.step:
            self._forget_newborn()

    def keep(self, scope, block):
        owner = block.scope
        while owner and owner is not scope:
            owner = owner.parent
        if owner:
            block.scope, block.kept = scope, True

    def exit(self, scope, failed):
        self.scopes.remove(scope)
        for block in (each for each in self.live if each.scope is scope):
            kept, block.kept = block.kept and not failed, False
            if kept or block.pins or (block.framework and not scope.reclaim):
                self._place(block, scope.parent)
            else:
                block.fate = "step" if scope.step else "scope"
        if scope.step:
            self._end_step()

    def _loose(self):
        return [x for x in self.live if not (x.scope or x.persistent or x.framework)]

    def mark_step_boundary(self):
        for block in self._loose():
            block.persistent = True
        self._forget_newborn()

    def reset(self):
        for block in self._loose():
            if not block.pins and not (block.size and block.capture in self.captures):
                block.fate = "reset"
        self._end_step()

    def _forget_newborn(self):
        for block in self.blocks:
            block.newborn = False

    def _end_step(self):
        for block in self.live:
            block.survivor |= block.newborn
        self._forget_newborn()
        self.events["step"] += 1
