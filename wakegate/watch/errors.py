"""What can go wrong in a source. None of it is the routine's fault, so none of it holds a routine."""


class SourceError(Exception):
    """A source is down, locked or altered. The message holds no secret."""


class QueryError(SourceError):
    """One statement failed or ran out of time. The snapshot is still good for others."""


class Busy(SourceError):
    """Someone else is writing the same rows of the store. Try again."""
