"""What every stand-in can do."""

from contextlib import ExitStack


class Service:
    """Stands in for one kind of outside system. A process has one of each kind."""

    connection_types: tuple[str, ...] = ()
    """The connections that it claims. One that claims none is started with the sandbox, and serves all DAG code."""

    def start(self) -> ExitStack:
        """Begin to serve. Closing the result stops that."""
        raise NotImplementedError

    def reset(self) -> None:
        """Forget what the last test did."""

    def snapshot(self) -> object:
        """The data that it holds now, in a form that `==` compares. None if it holds none."""
        return None
