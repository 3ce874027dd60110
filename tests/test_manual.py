"""The manual names only what exists."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MANUAL = sorted(ROOT.glob("docs/**/*.md"))


def test_troubleshooting_quotes_messages_that_the_code_has():
    files = [*ROOT.glob("src/*/*.cc"), *ROOT.glob("src/*/*.h"), *ROOT.glob("tools/launch/**/*.py")]
    # A long message is several literals in a row.
    code = re.sub(r'"\s+f?"', "", "".join(file.read_text() for file in files))
    page = (ROOT / "docs/guides/troubleshooting.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", page, re.M)
    quotes = [quote for row in rows for quote in re.findall("`(.*?)`", row)]
    assert len(quotes) > 40
    assert [q for q in quotes if not all(part.strip() in code for part in q.split("…"))] == []


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page: Path) -> set[str]:
    titles = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page: Path) -> list[tuple[Path, str]]:
    """The file and the anchor, which may be empty, of each relative link."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in found]


def test_links_lead_somewhere():
    pages = [*ROOT.glob("*.md"), *MANUAL, *ROOT.glob("examples/**/*.md")]
    broken = [
        f"{page.relative_to(ROOT)}: {target}#{anchor}"
        for page in pages
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert len(MANUAL) > 20
    assert set(MANUAL) - {target for target, _ in links(ROOT / "README.md")} == set()
