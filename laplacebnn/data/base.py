"""What the inference methods may ask of the data, whether it is in one process or spread over several."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from laplacebnn.data.batch import Batch


class BaseData(ABC):
    """Rows of inputs and targets, which are read in batches.

    `Data` has its rows in this process, and `ShardedData` spreads them over a process group. A batch is *prepared*
    once it has been checked against the model and given the network's dtype and device. All methods return prepared
    rows. The methods that are not abstract hold for a single process.

    Attributes
    ----------
    first : Batch
        The first batch, which shows the shapes of the rows.
    one_shot : bool
        Whether the source is an iterator, which can be read only once.
    progress : bool
        Whether `sum` shows a progress bar.
    keeps_batches : bool
        Whether each of the user's batches must stay whole and in order, because its rows affect each other.
    """

    def __init__(self, first: Batch, one_shot: bool) -> None:
        self.first = first
        self.one_shot = one_shot
        self.progress = False
        self.keeps_batches = False

    @property
    @abstractmethod
    def rows(self) -> int:
        """The number of rows. Counting them may take a pass over the data."""

    @property
    @abstractmethod
    def expected_rows(self) -> int | None:
        """The number of rows, as a loader announces it if it does. None if counting would use up a one-shot source."""

    @property
    @abstractmethod
    def full_batch(self) -> Batch | None:
        """All the rows as one batch, if they are cached in this process and have one shape. Otherwise None."""

    @property
    def has_full_batch(self) -> bool:
        """Whether every process has its rows cached as one batch."""
        return self.full_batch is not None

    def require_second_pass(self, reason: str) -> None:
        """Raise a ValueError if the data can be read only once. `reason` names what needs to read it again."""
        if self.one_shot:
            raise ValueError(
                f"The data is a one-shot iterator, but {reason} needs more than one pass. "
                "Pass a list of its batches, or a DataLoader."
            )

    @abstractmethod
    def batches(self, rows: int) -> Iterator[Batch]:
        """Yield this process's rows once, in batches that take at most the memory of `rows` rows of `first`."""

    def all_gather(self, items: list[Any]) -> list[Any]:
        """Concatenate the lists of all processes, such as results that each has computed from its `batches`."""
        return items

    @abstractmethod
    def sum(self, term: Callable[[Batch], list[Any]], rows: int) -> list[Any]:
        """Return the entrywise sum of `term(batch)` over all the data.

        Parameters
        ----------
        term : callable
            Maps a `Batch` to a list. Its entries are accumulated in place with `+=`, so they must be new objects.
            Entries that are lists are concatenated.
        rows : int
            About how many rows a batch has.
        """

    @abstractmethod
    def minibatches(self, rows: int) -> Iterator[Batch]:
        """Yield minibatches of about `rows` rows without end.

        Rows in memory are shuffled on each pass. A loader keeps its own order.
        """

    @abstractmethod
    def estimate(self, term: Callable[[Batch], list[Tensor]], minibatches: Iterator[Batch]) -> list[Tensor]:
        """Estimate the sum of `term` over all N rows, as N / n times its value on the next minibatch of n rows.

        Parameters
        ----------
        term : callable
            Maps a `Batch` to a list of new tensors.
        minibatches : iterator of Batch
            As the method `minibatches` returns it.
        """

    def common_seed(self, seed: int | None) -> int | None:
        """Return a seed that all processes share, for random draws that enter a sum over the data."""
        return seed

    @abstractmethod
    def example_rows(self, count: int) -> Batch:
        """Return up to `count` example rows without a pass over the data. They need not be representative."""

    @abstractmethod
    def sample_rows(self, count: int) -> Batch | None:
        """Return a representative sample of about `count` rows, or None if the rows are not in memory."""

    @abstractmethod
    def cached(self, ordered: bool = True) -> "BaseData":
        """Return the same rows, prepared and copied into memory if they are small enough.

        `ordered` sorts them by content. The search for w_MAP amplifies rounding errors, so only a fixed order of
        summation makes its result independent of the order in which the rows were given.
        """

    @abstractmethod
    def map_batches(self, change: Callable[[Batch], Batch | None], rows: int, most_rows: float) -> "BaseData | None":
        """Apply `change` to each batch of about `rows` rows, and return the results as data in memory.

        Return None if a process has more than `most_rows` rows, or if `change` returns None for any batch.
        """

    @abstractmethod
    def append_rows(self, prepared: Batch) -> "BaseData | None":
        """Return the data with the `prepared` rows appended, or None unless `has_full_batch`."""
