"""Reading the README and the docs."""

import re

from tests.support.files import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/**/*.md"))]


def blocks(page, language, data="/data"):
    """Return a page's code in one language, with its example folder replaced by a real one."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", (REPOSITORY / page).read_text(), re.M | re.S)
    return [re.sub(r"/data\b", str(data), code) for kind, code in found if kind == language]
