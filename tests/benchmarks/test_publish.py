import re

import pytest

import depthguard as dg
from benchmarks import common
from benchmarks.common import transcripts
from benchmarks.runs import RUNS
from benchmarks.tools import publish

PAGES = {name: (publish.ROOT / name).read_text("utf-8") for name in publish.PAGES}


@pytest.mark.parametrize("name", PAGES)
def test_a_page_has_its_tables_as_their_commands_printed_them(name):
    assert PAGES[name] == publish.written(PAGES[name], publish.ROOT)


def test_no_table_of_the_results_is_typed():
    typed = publish.MARKED_TABLE.sub("", PAGES["docs/results.md"])

    assert not re.findall(r"^\|.*", typed, re.MULTILINE)


def test_each_kept_transcript_has_a_table_in_the_docs():
    commands = set().union(*map(publish.commands_of, PAGES.values()))
    kept = set((publish.ROOT / publish.PRINTED).iterdir())

    assert kept == {publish.transcript_of(command, publish.ROOT) for command in commands}


def test_a_runs_table_and_figure_replace_those_at_their_markers(run, cells, monkeypatch, tmp_path):
    text = "<!-- trial: Trained on -->\n{}\n\nIt flags <!--trial|Trained on|Mean|Flagged-->{}<!---->%.\n"
    page = tmp_path / "page.md"
    page.write_text(text.format("| Old |\n| --- |", "101"))
    monkeypatch.setattr(publish, "PAGES", ["page.md"])
    monkeypatch.setitem(RUNS, "trial", "detection.cifar --data=mnist --few --suite=quick --detector=softmax")

    with pytest.raises(dg.DepthguardError, match="run that command first"):
        publish.publish(tmp_path, tmp_path)
    assert "Old" in page.read_text("utf-8")

    printed, _ = run("trial", "--jobs=1")
    publish.publish(tmp_path, tmp_path)

    table = printed.split("### Trained on\n\n")[1].split("\n\n")[0]
    assert page.read_text("utf-8") == text.format(
        table, round(float(cells(printed, "Mean over families")[0]))
    )


def test_an_excerpt_replaces_the_one_at_its_marker_and_no_later_one(monkeypatch, tmp_path):
    text = "<!-- trial: Ending -->\n```text\n{}\n```\n\n```text\nTyped\n```\n"
    page = tmp_path / "page.md"
    page.write_text(text.format("Old"))
    monkeypatch.setattr(publish, "PAGES", ["page.md"])

    with transcripts.recording(["trial", "--out", str(tmp_path)]):
        common.excerpt(["One", "", "Two"], "Ending")
    publish.publish(tmp_path, tmp_path)

    assert page.read_text("utf-8") == text.format("One\n\nTwo")
