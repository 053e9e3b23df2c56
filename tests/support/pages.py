"""Reading the README and the docs."""

import re

from tests.support.files import REPOSITORY

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def section(place):
    """Return a page, or with `#Heading` that section of it."""
    page, _, heading = place.partition("#")
    text = (REPOSITORY / page).read_text()
    if not heading:
        return text
    start = re.search(rf"^(#+) {heading}$", text, re.MULTILINE)
    return re.split(rf"\n\n#{{1,{len(start[1])}}} ", text[start.end() :])[0]


def blocks(place, language, data="/data"):
    """Return the code there in one language, with its example folder replaced by a real one."""
    found = re.findall(r"^```(\w*)\n(.*?)^```", section(place), re.M | re.S)
    return [re.sub(r"/data\b", str(data), code) for kind, code in found if kind == language]
