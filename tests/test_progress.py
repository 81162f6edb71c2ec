"""Progress events, their listeners, and the terminal display."""

import pytest

from splatkin.progress import (
    ProgressEvent,
    log_message,
    report_task,
    report_transient_task,
    send_progress_to,
    showing_progress,
    track_progress,
)


class CancelledError(Exception):
    pass


def test_event_follows_processing_of_each_item():
    log = []
    with send_progress_to(log.append):
        for item in track_progress("ab", "Stage"):
            log.append(item)
    assert log == [ProgressEvent("Stage", 0, 2), "a", ProgressEvent("Stage", 1, 2), "b", ProgressEvent("Stage", 2, 2)]


@pytest.mark.parametrize(
    ("item_count", "total", "expected_counts"),
    [
        (2, 2, [(0, 2), (1, 2), (2, 2)]),
        (1, 3, [(0, 3), (1, 3), (3, 3)]),
        (0, 3, [(0, 3), (3, 3)]),
        (2, None, [(0, None), (1, None), (2, None), (2, 2)]),
        (0, None, [(0, None), (0, 0)]),
    ],
    ids=["exact_total", "upper_bound", "empty_with_total", "unknown_total", "empty"],
)
def test_stage_starts_at_zero_and_ends_at_total(item_count, total, expected_counts):
    events = []
    generator = (index for index in range(item_count))
    with send_progress_to(events.append):
        assert list(track_progress(generator, "Stage", total)) == list(range(item_count))
    assert [(event.completed, event.total) for event in events] == expected_counts


def test_tasks_and_messages_are_reported_in_order():
    events = []
    with send_progress_to(events.append), report_task("Outer"), report_transient_task("Inner"):
        log_message("Message")
    assert events == [
        ProgressEvent("Outer", 0, 1),
        ProgressEvent("Inner", 0, None),
        ProgressEvent("", message="Message"),
        ProgressEvent("Inner", 1, 1),
        ProgressEvent("Outer", 1, 1),
    ]


def test_preview_is_rendered_only_on_request():
    results = []
    previews = []

    def render_preview():
        previews.append(list(results))

    def request_second_preview(event):
        if event.completed == 2:
            event.preview()

    with send_progress_to(request_second_preview):
        for item in track_progress("abc", "Stage", preview=render_preview):
            results.append(item)
    assert previews == [["a", "b"]]


def test_nested_listeners_receive_events_of_their_own_blocks():
    log = []
    with send_progress_to(lambda event: log.append(("outer", event.message))):
        log_message("before")
        with send_progress_to(lambda event: log.append(("inner", event.message))):
            log_message("inside")
        log_message("after")
    log_message("outside")
    assert log == [("outer", "before"), ("outer", "inside"), ("inner", "inside"), ("outer", "after")]


def test_listener_exception_cancels_stage_and_removes_listener():
    def cancel_after_two_items(event):
        if event.completed == 2:
            raise CancelledError

    processed = []
    with pytest.raises(CancelledError), send_progress_to(cancel_after_two_items):
        for item in track_progress(range(5), "Stage"):
            processed.append(item)
    assert processed == [0, 1]
    assert list(track_progress(range(5), "Stage")) == [0, 1, 2, 3, 4]


@pytest.fixture
def read_terminal_lines(capsys, monkeypatch):
    """Disables Rich's animation, so that standard error holds only the messages and the final state of the bars."""
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    monkeypatch.setenv("COLUMNS", "100")

    def read_lines():
        stdout, stderr = capsys.readouterr()
        assert stdout == ""
        return [line for line in stderr.splitlines() if line]

    return read_lines


def test_terminal_prints_messages_verbatim_above_bars(read_terminal_lines):
    message = "[bold]clip[/bold] :smile: " + "x" * 150
    with showing_progress():
        for stage in ("First [red]", "Second", "Second"):
            list(track_progress(range(2), stage, total=4))
        log_message(message)
    message_line, *bars = read_terminal_lines()
    assert message_line == message
    assert [bar[:28].rstrip() for bar in bars] == ["First [red]", "Second", "Second"]
    assert all("100%" in bar for bar in bars)


def test_terminal_removes_finished_stages_of_unknown_or_zero_length(read_terminal_lines):
    with showing_progress():
        list(track_progress((index for index in range(3)), "Unknown length"))
        list(track_progress([], "Zero length"))
        with report_transient_task("Transient"), report_task("One step"):
            pass
    [bar] = read_terminal_lines()
    assert bar.startswith("One step")
    assert "100%" in bar


def test_terminal_shows_unfinished_stages_after_exception(read_terminal_lines):
    with pytest.raises(CancelledError), showing_progress(), report_transient_task("Unknown length"):
        for index in track_progress(range(4), "Known length"):
            if index == 1:
                raise CancelledError
    unknown_bar, known_bar = read_terminal_lines()
    assert unknown_bar.startswith("Unknown length")
    assert "%" not in unknown_bar
    assert known_bar.startswith("Known length")
    assert "25%" in known_bar


def test_nothing_is_printed_without_terminal_listener(read_terminal_lines):
    list(track_progress(range(3), "Stage"))
    log_message("Message")
    assert read_terminal_lines() == []
