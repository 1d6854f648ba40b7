"""Habits that keep the source readable, and docs that point at things that exist."""

import ast
import re
from collections import Counter

from tests.support.engine import ROOT

PACKAGE = ROOT / "src/partywall"
GUARD = ROOT / "guard/src"
MODULES = {f: ast.parse(f.read_text()) for folder in (PACKAGE, GUARD) for f in folder.rglob("*.py")}
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def repeated(names):
    return [name for name, count in Counter(names).items() if count > 1]


def classes_in(tree):
    return [node for node in tree.body if isinstance(node, ast.ClassDef)]


def test_no_two_modules_or_classes_have_the_same_name():
    assert repeated(file.name for file in MODULES) == ["__init__.py"]
    names = (node.name for tree in MODULES.values() for node in classes_in(tree))
    assert repeated(names) == []


def test_every_module_has_a_docstring():
    assert [file for file, tree in MODULES.items() if not ast.get_docstring(tree)] == []


def test_a_line_makes_one_assignment():
    def is_packed(node):
        both_tuples = isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple)
        return both_tuples or len(node.targets) > 1

    packed = [
        f"{file.name}:{node.lineno}"
        for file, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and is_packed(node)
    ]
    assert packed == []


def test_every_class_of_the_engine_says_what_it_is_for():
    engine = [tree for file, tree in MODULES.items() if file.is_relative_to(PACKAGE / "engine")]
    classes = [node for tree in engine for node in classes_in(tree)]
    assert len(classes) > 20
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def anchors_in(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_docs_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_in(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_each_claim_of_isolation_names_files_and_tests_that_exist():
    text = (ROOT / "docs/isolation.md").read_text()
    folders = (PACKAGE, GUARD, ROOT / "tests")
    files = [str(file) for folder in folders for file in folder.rglob("*.*")]
    tests = "".join(file.read_text() for file in (ROOT / "tests").rglob("test_*.py"))
    named = re.findall(r"`([\w/]+\.[chp]+y?)`", text)
    assert len(named) > 30
    assert [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
    assert [name for name in re.findall(r"`(test_\w+)…`", text) if f"def {name}" not in tests] == []
