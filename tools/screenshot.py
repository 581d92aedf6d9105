"""A picture of a report page: `python -m tools.screenshot report.html out.png [dark] [phone]`."""

import sys
from pathlib import Path

from tests.support.browser import chromium


def main(page_file, picture, *looks):
    with chromium() as browser:
        page = browser.new_page(
            viewport={"width": 380 if "phone" in looks else 960, "height": 600},
            color_scheme="dark" if "dark" in looks else "light",
        )
        page.goto(Path(page_file).absolute().as_uri())
        page.screenshot(path=picture, full_page=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
