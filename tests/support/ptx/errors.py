"""What a kernel can do wrong."""


class PtxError(Exception):
    def __init__(self, message, culprit=0):
        """`culprit` is a position among the threads that ran the instruction, which the machine turns into a name."""
        super().__init__(message)
        self.culprit = culprit


class RaceError(PtxError):
    pass


class OverrunError(PtxError):
    pass


class MisalignedError(PtxError):
    pass


class DivergenceError(PtxError):
    pass


class UnknownInstructionError(PtxError):
    pass


class UninitialisedError(PtxError):
    pass
