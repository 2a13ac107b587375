"""--time: how much of it is left."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Budget:
    seconds: float | None  # for the whole run, however often it is resumed
    began: float  # this command, by the monotonic clock
    earlier: float = 0.0  # what the commands before it spent

    @property
    def spent(self) -> float:
        return self.earlier + time.monotonic() - self.began

    @property
    def left(self) -> float:
        return self.share(1) - self.spent

    def share(self, part: float) -> float:
        return part * (self.seconds or math.inf)
