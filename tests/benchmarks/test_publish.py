import re

import pytest

import depthguard as dg
from benchmarks import publish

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


def test_a_runs_table_replaces_the_one_under_its_marker(run, monkeypatch, tmp_path):
    command = "fusion --data=mnist --few --suite=quick --detector=softmax"
    page = tmp_path / "page.md"
    page.write_text(f"Before\n\n<!-- table 2 of: {command} -->\n| Old |\n| --- |\n\nAfter\n")
    monkeypatch.setattr(publish, "PAGES", ["page.md"])

    with pytest.raises(dg.DepthguardError, match="run that command first"):
        publish.publish(tmp_path, tmp_path)
    assert "Old" in page.read_text("utf-8")

    printed, _ = run(*command.split(), "--jobs=1")
    publish.publish(tmp_path, tmp_path)

    second = printed.split("\n\n")[1]
    assert page.read_text("utf-8") == f"Before\n\n<!-- table 2 of: {command} -->\n{second}\n\nAfter\n"
