import pkgutil
import re
import shlex

import manual
import pytest
from pjrt_support import output_of

ROOT = manual.DOCS.parent
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("benchmarks/*.md"), *manual.DOCS.rglob("*.md")]


def follow(*pages, **environment):
    script = f"import runpy, sys; sys.argv[1:] = {pages!r}; runpy.run_path({manual.__file__!r}, run_name='__main__')"
    return [line for line in output_of(script, **environment) if line.startswith("Followed")]


def test_the_examples_run():
    pytest.importorskip("nvidia.cu13")
    assert len(follow(JAX_PLATFORMS=None, BRAZE_DEVICE="host")) == len(list(manual.DOCS.rglob("*.md"))) - 1


@pytest.mark.gpu
def test_the_examples_run_on_a_gpu():
    assert len(follow("standalone.md", "explain.md", "toolkit/cublaslt.md", BRAZE_DEVICE="cuda")) == 3


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_the_readme_to_every_page():
    broken, listed = [], set()
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
            target = (page.parent / file).resolve() if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
            if page == ROOT / "README.md":
                listed.add(target)
    assert not broken
    assert not {page.resolve() for page in manual.DOCS.rglob("*.md")} - listed


def test_every_script_that_is_named_exists_and_has_its_options():
    """Most of these commands need a GPU or take minutes. The scripts have tests of their own."""
    text = "\n".join(page.read_text() for page in PAGES)
    commands = re.findall(r"python ((?:benchmarks|examples)/\S+\.py)([^`\n]*)", text)
    assert len(commands) > 10
    for script, rest in commands:
        source = (ROOT / script).read_text()
        siblings = "".join(file.read_text() for file in (ROOT / script).parent.glob("*.py"))  # which share options
        options = [word.partition("=")[0] for word in shlex.split(rest, comments=True) if word.startswith("--")]
        assert source and all(f'"{option}"' in siblings for option in options), (script, rest)


def test_every_dotted_name_in_the_manual_exists():
    text = "".join(page.read_text() for page in manual.DOCS.rglob("*.md"))
    names = set(re.findall(r"`(braze(?:\.\w+)+)", text))
    assert len(names) > 10 and all(pkgutil.resolve_name(name) for name in names)
