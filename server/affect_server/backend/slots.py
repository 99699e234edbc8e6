"""Which sequence holds which slot of a KV cache. Keeps accounts only; holds no tensors."""

import heapq
from dataclasses import dataclass, field


@dataclass
class Slot:
    index: int
    used_at: float
    tokens: list[int] = field(default_factory=list)  # the dialogue so far


class SlotTable:
    def __init__(self, capacity: int, idle_expiry_s: float) -> None:
        self.held: dict[int, Slot] = {}
        self.free = list(range(capacity))  # a heap: the lowest slot goes first, which keeps batches dense
        self._idle_expiry_s = idle_expiry_s

    def open(self, sequence_id: int, now: float) -> Slot | None:
        """An empty slot for the sequence, or None if all are held."""
        self.release(sequence_id)
        if not self.free:
            return None
        slot = self.held[sequence_id] = Slot(heapq.heappop(self.free), now)
        return slot

    def resume(self, sequence_id: int, position: int, now: float) -> Slot | None:
        """The sequence's slot, cut back to `position` to drop wrong drafts. None if it does not reach that far."""
        slot = self.held.get(sequence_id)
        if slot is None or len(slot.tokens) < position:
            return None
        del slot.tokens[position:]
        slot.used_at = now
        return slot

    def release(self, sequence_id: int) -> None:
        if slot := self.held.pop(sequence_id, None):
            heapq.heappush(self.free, slot.index)

    def expire(self, now: float) -> None:
        """Free the slots of sequences whose orchestrator has gone."""
        for sequence_id in [key for key, slot in self.held.items() if now - slot.used_at > self._idle_expiry_s]:
            self.release(sequence_id)
