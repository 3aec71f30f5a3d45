"""Links in the project's Markdown, and mentions of its pages in other files, lead somewhere."""

import posixpath
import re
import subprocess
from collections import Counter
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from scripts.generate import ROOT

DOCS = "docs"
MARKDOWN = MarkdownIt("commonmark").enable("table")
MENTION = re.compile(r"(?<![\w./-])(?:\.\./)*([\w/-]+\.md)\b(?:#([\w-]+))?")


class Page(HTMLParser):
    """The links and anchors of a Markdown file, as GitHub renders it."""

    def __init__(self, text):
        super().__init__()
        self.links, self.anchors = [], set()
        self._heading, self._slugs = "", Counter()
        self.feed(MARKDOWN.render(text))

    def handle_starttag(self, tag, attrs):
        self.links += [value for name, value in attrs if name in ("href", "src")]
        self.anchors |= {value for name, value in attrs if name in ("id", "name")}
        if re.fullmatch(r"h\d", tag):
            self._heading = ""

    def handle_data(self, data):
        self._heading += data

    def handle_endtag(self, tag):
        if re.fullmatch(r"h\d", tag):
            slug = re.sub(r"[^\w -]", "", self._heading.lower()).replace(" ", "-")
            self.anchors.add(f"{slug}-{self._slugs[slug]}" if self._slugs[slug] else slug)
            self._slugs[slug] += 1


@dataclass
class Project:
    texts: dict[str, str]
    """Each file's text, by its path from the root."""

    def __post_init__(self):
        self.pages = {path: Page(text) for path, text in self.texts.items() if path.endswith(".md")}
        self.folders = {str(each) for path in self.texts for each in PurePosixPath(path).parents}

    def has(self, path, anchor):
        if anchor and path in self.pages:
            return anchor in self.pages[path].anchors
        return path in self.texts or path in self.folders

    def links_of(self, path):
        """Yield each relative link, with the path and the anchor that it leads to."""
        for link in self.pages[path].links:
            url = urlsplit(link)
            if not (url.scheme or url.netloc):
                target = posixpath.join(posixpath.dirname(path), unquote(url.path))
                yield link, posixpath.normpath(target) if url.path else path, unquote(url.fragment)

    def broken_links(self):
        return [
            f"{path}: {link}"
            for path in self.pages
            for link, target, anchor in self.links_of(path)
            if not self.has(target, anchor)
        ]

    def broken_mentions(self):
        return [
            f"{path}: {mention[0]}"
            for path, text in self.texts.items()
            if path not in self.pages and ".md" in text
            for mention in MENTION.finditer(text)
            if self._is_ours(mention[1], path) and not self.has(*mention.groups())
        ]

    def _is_ours(self, page, mentioned_in):
        """Tell the project's pages from others, such as a model's card or a test's sample file."""
        if "/" in page:
            return page.partition("/")[0] in self.folders
        return page.removesuffix(".md").isupper() and not mentioned_in.startswith("tests/")

    def unlisted_pages(self):
        listed = {target for _, target, _ in self.links_of("README.md")}
        return [path for path in self.pages if path.startswith(f"{DOCS}/") and path not in listed]


@pytest.fixture(scope="module")
def project():
    """The files that git tracks or would add. A link to an ignored file is broken for readers."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    paths = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    files = {path: Path(ROOT, path) for path in paths if Path(ROOT, path).is_file()}
    return Project({path: file.read_text("utf-8", "replace") for path, file in files.items()})


def test_every_relative_link_resolves(project):
    assert project.broken_links() == []


def test_every_page_that_another_file_mentions_exists(project):
    assert project.broken_mentions() == []


def test_the_readme_links_to_every_page_of_the_manual(project):
    assert project.unlisted_pages() == []


GUIDE = f"{DOCS}/guide.md"
SOUND = {
    "README.md": f"[Guide]({GUIDE}) [web](https://example.test/x.md) `[code](absent.md)`",
    GUIDE: "# A `job`'s [life](../README.md)\n## Twice\n## Twice\n```\n# Comment\n```\n",
    "src/main.py": f"# See {GUIDE}#twice-1. The card is model/README.md.",
}


def test_a_sound_project_passes():
    links = "[a](guide.md#a-jobs-life) [b](#own) [c](../src/) [d](guide.md#twice-1)\n# Own"
    project = Project(SOUND | {"src/README.md": links.replace("guide.md", f"../{GUIDE}")})
    assert project.broken_links() + project.broken_mentions() + project.unlisted_pages() == []


@pytest.mark.parametrize(
    "text",
    [
        "[a](absent.md)",
        "[a](Guide.md)",
        "[a](README.md)",
        "[a](guide.md#absent)",
        "[a](guide.md#comment)",
        "[a](guide.md#twice-2)",
        "[a](#twice)",
        "![a](absent.svg)",
        '<img src="absent.svg">',
        "[a][b]\n\n[b]: absent.md",
        "| a |\n|---|\n| [a](absent.md) |",
    ],
)
def test_a_broken_link_is_found(text):
    assert len(Project(SOUND | {f"{DOCS}/other.md": text}).broken_links()) == 1


@pytest.mark.parametrize(
    "page", [f"{DOCS}/absent.md", f"{GUIDE}#absent", "src/README.md", "EXTENDING.md"]
)
def test_a_broken_mention_is_found(page):
    project = Project(SOUND | {"chart/values.yaml": f"# See {page}."})
    assert project.broken_mentions() == [f"chart/values.yaml: {page}"]


def test_an_unlisted_page_is_found():
    assert Project(SOUND | {f"{DOCS}/lost.md": ""}).unlisted_pages() == [f"{DOCS}/lost.md"]
