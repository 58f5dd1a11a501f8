"""A network that drops, repeats, delays and reorders messages."""

from collections import Counter
from dataclasses import dataclass


@dataclass
class Faults:
    """Probabilities, for each message or each tick."""

    drop: float = 0.0
    repeat: float = 0.0
    delay: float = 0.0
    trainer_death: float = 0.0
    takeover: float = 0.0
    shard_death: float = 0.0
    newcomer: float = 0.0


class Network:
    def __init__(self, rng, faults):
        self.rng, self.faults, self.now, self.flight = rng, faults, 0.0, []
        self.seen = Counter()
        """How often each thing has happened, so that a test knows what it has tried."""

    def send(self, to, message):
        if self.rng.random() < self.faults.drop:
            self.seen["dropped"] += 1
            return
        while True:
            late = self.rng.expovariate(1.0) if self.rng.random() < self.faults.delay else 0
            self.flight.append((self.now + late, to, message))
            if self.rng.random() >= self.faults.repeat:
                return
            self.seen["repeated"] += 1

    def arrivals(self):
        due = [each for each in self.flight if each[0] <= self.now]
        self.flight = [each for each in self.flight if each[0] > self.now]
        self.rng.shuffle(due)
        return [(to, message) for _, to, message in due]
