"""The transport of a group that has one member."""

from nkern.comm.transports.patterns import Exchange, Pattern
from nkern.comm.transports.transfer import Transfer, Transport, deliver
from nkern.infer.dtypes import Array


class Local(Transport[Array]):
    """Copies the source to the target."""

    def run(self, pattern: Pattern, source: Array, target: Array, transfer: Transfer) -> None:
        if not isinstance(pattern, Exchange):
            deliver(source, target)
            return
        for (_, sent), (_, received) in zip(pattern.sends, pattern.receives, strict=True):
            deliver(sent.within(source), received.within(target))
