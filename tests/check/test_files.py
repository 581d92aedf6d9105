"""`whyhang check` as a linter: files, settings, formats and bad input."""

import json
import subprocess

import nbformat
import pytest

from benchmarks.recall import score
from tests.support.jobs import ROOT, WHYHANG

FAULT = "import torch.distributed as dist\nif dist.get_rank() == 0:\n    dist.barrier()\n"


def check(folder, files, *words):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return subprocess.run([*WHYHANG, "check", *words], cwd=folder, capture_output=True, text=True)


def causes(done):
    return [finding["cause"] for finding in json.loads(done.stdout)["findings"]]


def test_a_folder_is_read_without_what_is_ignored_or_excluded_and_nothing_runs(tmp_path):
    names = "a.py out/b.py sub/c.py sub/keep.py old/d.py env/e.py .hidden/f.py".split()
    files = dict.fromkeys(names, "open('it-ran', 'w')\n" + FAULT) | {
        ".gitignore": "out/\nkeep.py\n",
        "sub/.gitignore": "c.py\n!keep.py\n",
        "env/pyvenv.cfg": "",
        "pyproject.toml": '[tool.whyhang]\nexclude = ["old"]\n',
    }
    done = check(tmp_path, files, "--format=json")
    assert (done.returncode, [each["file"] for each in causes(done)]) == (
        3,
        ["a.py", "sub/keep.py"],
    )
    assert not (tmp_path / "it-ran").exists()
    assert check(tmp_path, {}, "old/d.py").returncode == 0


def test_settings_switch_a_kind_off_and_a_wrong_one_is_named(tmp_path):
    files = {"a.py": FAULT, "pyproject.toml": '[tool.whyhang]\nignore = ["divergent-branch"]'}
    assert check(tmp_path, files).stdout == "whyhang: checked 1 file and found nothing\n"
    done = check(tmp_path, {"pyproject.toml": '[tool.whyhang]\nignore = ["divergent"]'})
    assert (done.returncode, "'divergent'" in done.stderr) == (2, True)


def test_a_notebook_is_one_program_and_its_lines_count_within_cells(tmp_path):
    head, _, branch = FAULT.partition("\n")
    code = [
        f"%pip install x\n{head}\nfiles = !ls",
        "%%bash\nif then",
        "def broken(",
        f"dist?\n{branch}",
    ]
    cells = [nbformat.v4.new_markdown_cell("# Title"), *map(nbformat.v4.new_code_cell, code)]
    done = check(
        tmp_path,
        {"a.ipynb": nbformat.writes(nbformat.v4.new_notebook(cells=cells))},
        "--format=json",
    )
    assert [(each["cell"], each["line"]) for each in causes(done)] == [(5, 2)]
    assert done.stderr == "whyhang: skipped: cell 4 of a.ipynb does not parse\n"


def test_files_are_read_as_they_were_saved_and_bad_ones_are_named(tmp_path):
    good = {
        "bom.py": FAULT.replace("\n", "\r\n").encode("utf-8-sig"),
        "latin.py": f"# coding: latin-1\n{FAULT}# é".encode("latin-1"),
    }
    bad = {
        "broken.py": ("def f(:\n", "does not parse at line 1"),
        "deep.py": (FAULT + "x = " + "1 + " * 9000 + "1", "nested more deeply"),
        "wide.py": (FAULT.encode("utf-16"), "save it as UTF-8"),
        "huge.py": ("#" * 2**21 + "\n", "2 MB"),
        "cut.ipynb": ('{"cells": [', "not a whole notebook"),
    }
    done = check(tmp_path, good | {name: text for name, (text, _) in bad.items()}, "--format=json")
    assert [(each["file"], each["line"]) for each in causes(done)] == [
        ("bom.py", 2),
        ("latin.py", 3),
    ]
    said = {line.split()[2]: line for line in done.stderr.splitlines()}
    assert {name: reason in said[name] for name, (_, reason) in bad.items()} == dict.fromkeys(
        bad, True
    )


@pytest.mark.parametrize(
    ("word", "said"),
    [("absent.py", "does not exist"), ("bad.py", "does not parse"), ("empty", "no .py")],
)
def test_with_nothing_to_check_it_says_why_in_one_line(tmp_path, word, said):
    done = check(tmp_path, {"bad.py": "(", "empty/notes.txt": ""}, word)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert said in done.stderr


def test_github_gets_one_escaped_line_for_each_finding(tmp_path):
    done = check(tmp_path, {"a,b.py": FAULT}, "--format=github")
    assert done.stdout.startswith(
        "::error title=whyhang divergent-branch,file=a%2Cb.py,line=2::only"
    )
    assert done.stdout.count("\n") == 1


def test_the_examples_are_clean():
    done = subprocess.run([*WHYHANG, "check", "examples"], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "whyhang: checked 5 files and found nothing\n"


def test_generated_early_stops_are_found_and_their_twins_get_no_error():
    assert [score(seed)[1:3] for seed in range(0, 170, 17)] == [(True, False)] * 10
