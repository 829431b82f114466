"""The steps of a plan that move bytes between ranks."""

from dataclasses import dataclass
from typing import NamedTuple


class Message(NamedTuple):
    peer: int
    start: int  # in bytes
    nbytes: int
    packed: bool = False  # whether it is sent from the step's second input, not its first


@dataclass(frozen=True, eq=False)
class Transfer:
    """Starts to send from the step's inputs and to receive into its output, and does not wait.

    All ranks start their transfers in one order, which is how messages are matched.
    """

    sends: tuple[Message, ...]
    receives: tuple[Message, ...]
    flops = 0

    @property
    def sent(self) -> int:
        return sum(message.nbytes for message in self.sends)

    @property
    def received(self) -> int:
        return sum(message.nbytes for message in self.receives)

    @property
    def traffic(self) -> int:
        return self.sent + self.received

    @property
    def nbytes(self) -> int:
        return 128 * (len(self.sends) + len(self.receives))


@dataclass(frozen=True, eq=False)
class Wait:
    """Ends a transfer. Its step names the same buffers, which keeps them from being reused."""

    transfer: Transfer
    flops = traffic = nbytes = 0
