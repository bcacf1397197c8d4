"""Which of the service's environment variables other programs may see."""

import os
import re

_OURS = re.compile(r"KERNELGATE_.*|(GITHUB|GH)_TOKEN|PG(PASSWORD|PASSFILE|SERVICE.*|SSL.*)")
_INDEXES = re.compile(r"(PIP|UV)_.*(INDEX|LINKS).*")
_SECRET_NAME = re.compile(
    r"PASSWORD|PASSWD|(^|_)(TOKEN|SECRET|CREDENTIALS?|AUTH|API_?KEY|(ACCESS|PRIVATE)_KEY)(_|$)", re.I
)
_SECRET_VALUE = re.compile(r"://[^/\s]+@")


def for_tools() -> dict[str, str]:
    """All but kernelgate's own settings and secrets."""
    return {name: value for name, value in os.environ.items() if not _OURS.fullmatch(name)}


def for_stack(*, candidate: bool = False) -> dict[str, str]:
    """A candidate is code that nobody here has chosen to trust yet, so it gets nothing that looks like a secret."""
    return {
        name: value
        for name, value in for_tools().items()
        if not (_INDEXES.fullmatch(name) or (candidate and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))))
    }
