import io
import re

from rich.console import Console

from depthguard import progress
from depthguard.cli.reporters import Bars, LogLines
from depthguard.cli.terminal import reporting


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def test_the_library_is_silent(capsys):
    progress.say("soon")
    assert list(progress.track(range(3), "Counting", 3)) == [0, 1, 2]
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_command_says_its_line_on_standard_error(capsys):
    with reporting():
        progress.say("This takes [about] a minute")
    assert tuple(capsys.readouterr()) == ("", "This takes [about] a minute\n")


def test_a_log_file_gets_the_time_left_every_half_minute(capsys):
    clock = Clock()
    with progress.reporting_to(LogLines(clock)):
        for _ in progress.track(range(4), "Attacks", 4):
            for _ in progress.track(range(5), "Images", 5):
                clock.now += 10

    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 200 // 30
    assert lines[0] == "Attacks: 0 of 4 | Images: 3 of 5, about 20 s left"
    assert lines[3] == "Attacks: 2 of 4, about 80 s left | Images: 2 of 5, about 30 s left"


def test_a_short_run_writes_nothing_to_a_log_file(capsys):
    with progress.reporting_to(LogLines(Clock())):
        assert sum(progress.track(range(100), "Counting")) == 4950
    assert capsys.readouterr().err == ""


def test_a_terminal_gets_bars_and_lines():
    screen = io.StringIO()
    with progress.reporting_to(Bars(Console(file=screen, force_terminal=True, force_interactive=True))):
        for _ in progress.track(range(2), "Attacks", 2):
            progress.say("[red]a line")
    assert "Attacks" in screen.getvalue()
    assert screen.getvalue().count("[red]a line") == 2


def test_a_planned_job_counts_down_steadily_through_uneven_steps(capsys):
    plan = {"Training": [120.0], "Examples": [90.0, 90.0] + [3.0] * 100, "Calibrating": [30.0]}
    clock = Clock()

    with progress.reporting_to(LogLines(clock)), progress.following(plan):
        for _ in progress.track(range(40), "Training", 40):
            clock.now += 3.3
        for seconds in progress.track(plan["Examples"], "Examples", 102):
            clock.now += 1.1 * seconds

    minutes = [int(left) for left in re.findall(r"about (\d+) min left", capsys.readouterr().err)]
    assert minutes[0] == 10 and len(minutes) > 10
    assert minutes == sorted(minutes, reverse=True)
