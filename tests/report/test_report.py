"""Diagnostics, and their HTML report, for a short and small clip that shows only the person's front."""

from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from splatkin.capture import open_capture
from splatkin.compute.devices import CPU
from splatkin.perception import Selection
from splatkin.perception.shots import Shot
from splatkin.pipeline.models import load_models
from splatkin.pipeline.stages import reconstruct_avatars
from splatkin.report import Issue, IssueCode, diagnose_avatar, render_report
from splatkin.track import RefinementSettings
from splatkin.train import Settings
from splatkin.train.validation import iter_posed_mattes
from splatkin_dev.samples import SAMPLE_VIDEO, write_video

FRAME_COUNT = 6  # The first is empty.
FAST_SETTINGS = Settings(
    tracked_frames=FRAME_COUNT,
    views=FRAME_COUNT,
    splats=2000,
    steps=40,
    fine_share=0,
    tracking=RefinementSettings(keypoint_steps=40, silhouette_steps=20),
)


@pytest.fixture(scope="module")
def reconstruction(body, tmp_path_factory):
    """The training result, the training set and the scene."""
    images = [frame.image for frame in open_capture(SAMPLE_VIDEO).primary.downscale(3).read(range(FRAME_COUNT))]
    images[0] = np.repeat(images[0][:, :1], images[0].shape[1], 1)
    capture = open_capture(write_video(tmp_path_factory.mktemp("video") / "in.mp4", images))
    selection = Selection(max_frames=FRAME_COUNT)
    scene, [dataset], [result] = reconstruct_avatars(capture, selection, body, load_models(), FAST_SETTINGS, CPU)
    return result, dataset, scene


def compute_diagnostics(reconstruction, **thresholds):
    result, dataset, scene = reconstruction
    return diagnose_avatar(result, dataset, scene.people[0], scene, replace(FAST_SETTINGS, **thresholds))


class PageParser(HTMLParser):
    """Collects the tag names, attribute names and text of `page`."""

    def __init__(self, page):
        super().__init__()
        self.tags = set()
        self.attribute_names = set()
        self.texts = []
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attribute_names.update(name for name, _ in attrs)

    def handle_data(self, data):
        self.texts.append(data)


def test_diagnostics_have_codes_and_values(reconstruction):
    diagnostics = compute_diagnostics(reconstruction)
    issue_values = {issue.code: issue.values for issue in diagnostics.issues}
    assert issue_values.keys() == {IssueCode.EXCLUDED_SHOTS, IssueCode.UNSEEN_SIDES, IssueCode.LOW_RESOLUTION}
    assert issue_values[IssueCode.UNSEEN_SIDES] == {"sides": ["left", "back left", "back", "back right", "right"]}
    assert issue_values[IssueCode.LOW_RESOLUTION]["height_px"] == pytest.approx(270, rel=0.1)
    assert diagnostics.excluded_frames["other_shot"] == {0}
    assert issue_values[IssueCode.EXCLUDED_SHOTS]["shots"] == (Shot(0, 1, "absent"), Shot(1, FRAME_COUNT))
    assert diagnostics.view_counts["front"] == FRAME_COUNT - 1
    assert diagnostics.failure is None


@pytest.mark.parametrize("thresholds", [{"min_mask_iou": 1}, {"max_outlier_fraction": -1}])
def test_fit_fails_beyond_either_threshold(reconstruction, thresholds):
    diagnostics = compute_diagnostics(reconstruction, **thresholds)
    expected_values = {"mask_iou": diagnostics.mask_iou, "outlier_fraction": diagnostics.outlier_fraction}
    assert diagnostics.failure == Issue(IssueCode.FIT_FAILED, expected_values)


@pytest.mark.parametrize("code", IssueCode)
def test_issue_has_message_and_hint(code):
    values = {
        "description": "The footage has 2 shots.",
        "gain": 2.0,
        "inconsistent_fraction": 0.5,
        "ranges": "1.00 s to 2.00 s",
        "exposure_range": 0.2,
        "sides": ["left", "back"],
        "parts": ["legs", "feet"],
        "height_px": 300.0,
        "mask_iou": 0.5,
        "outlier_fraction": 0.4,
    }
    issue = Issue(code, values)
    assert issue.message.endswith(".")
    assert "[" not in issue.message  # Lists are joined with commas.
    assert issue.hint


def test_report_keeps_file_names_as_text(reconstruction, tmp_path):
    result, dataset, scene = reconstruction
    directory = tmp_path / "<script>x"
    directory.mkdir()
    frame_name = '" onerror="x"><script>y'
    stream = replace(dataset.examples[0].stream, path=directory, names=[frame_name] * FRAME_COUNT)
    dataset = replace(dataset, examples=(replace(dataset.examples[0], stream=stream),))
    diagnostics = compute_diagnostics((result, dataset, scene))
    examples = iter_posed_mattes(result.avatar, dataset.examples, scene)
    preview = np.zeros((8, 8, 3), np.uint8)

    page = PageParser(render_report(diagnostics, stream, result.avatar.skeleton, preview, examples, []))

    assert "script" not in page.tags
    assert "onerror" not in page.attribute_names
    assert {"The avatar from <script>x", frame_name} <= set(page.texts)
    assert {text for issue in diagnostics.issues for text in (issue.message, issue.hint)} <= set(page.texts)
