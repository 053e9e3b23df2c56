"""The versions of DALI that the drop-ins are tested on, and what is known of each."""

from typing import NamedTuple


class Traits(NamedTuple):
    """The defaults are safe with any version."""

    #: Its C++ classes and its workers' shared memory are laid out as `_tensors` and `_transport`
    #: expect. A symbol's name says nothing of that.
    has_known_layout: bool = False
    #: It copies memory that we have fed it before that leaves the pipeline.
    copies_fed_outputs: bool = False


TESTED = {
    "1.53": Traits(has_known_layout=True),
    "2.4": Traits(has_known_layout=True, copies_fed_outputs=True),
}


def tested(conjunction: str) -> str:
    return f" {conjunction} ".join(TESTED)


def installed() -> Traits:
    from nvidia.dali import __version__

    return TESTED.get(".".join(__version__.split(".")[:2]), Traits())
