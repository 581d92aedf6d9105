"""Run folders of every release open, and those of a later one are refused by name."""

import json
import subprocess

import msgspec
import pytest

from tests.support.jobs import ROOT, WHYHANG, checked

STORED = sorted((ROOT / "tests" / "stored_runs").glob("*/*.tar.gz"))


def unpack(archive, folder):
    subprocess.run(["tar", "-xf", archive, "--one-top-level=run"], cwd=folder, check=True)


def explained(folder, form="json"):
    command = [*WHYHANG, "explain", f"--format={form}", "run"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize("archive", STORED, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_a_run_folder_of_any_release_opens_whole(archive, tmp_path):
    unpack(archive, tmp_path)
    (finding,) = checked(json.loads(explained(tmp_path).stdout))["findings"]
    (excerpt,) = finding["evidence"]["excerpts"]
    assert (finding["kind"], finding["culprits"]) == ("divergent-branch", [1])
    assert excerpt["lines"][finding["cause"]["line"] - excerpt["first_line"]].endswith("# cause")
    assert "The last collectives" in explained(tmp_path, "html").stdout


def test_each_release_has_a_stored_run_of_each_form():
    for release in {archive.parent for archive in STORED}:
        forms = {archive.name.partition(".")[0] for archive in release.iterdir()}
        assert forms >= {"ended", "killed", "nodes"}


def test_a_journal_of_a_later_format_is_named(tmp_path):
    unpack(STORED[0].with_name("killed.tar.gz"), tmp_path)
    notes = next(tmp_path.rglob("*.notes"))
    notes.write_text(notes.read_text().replace('"version": 1', '"version": 99'))
    result = explained(tmp_path)
    assert result.returncode == 2
    assert "a journal of a newer whyhang, in format 99" in " ".join(result.stderr.split())


def test_a_view_of_a_later_format_is_named_and_the_other_node_is_still_read(tmp_path):
    unpack(STORED[0].with_name("nodes.tar.gz"), tmp_path)
    next(tmp_path.rglob("*.view")).write_bytes(msgspec.msgpack.encode({"version": 99}))
    result = explained(tmp_path)
    assert "a node's view of a newer whyhang, in format 99" in " ".join(result.stderr.split())
    assert json.loads(result.stdout)["findings"]
