"""The Python examples in the documentation run, and its relative links resolve."""

import re
from functools import partial
from pathlib import Path

import pytest

import splatkin
from splatkin.capture import open_capture
from splatkin.inset import InsetGANSettings
from splatkin.track import RefinementSettings
from splatkin.train import PRESETS, Settings
from splatkin_dev.samples import SAMPLE_VIDEO, write_video

ROOT = Path(__file__).parents[1]
PAGES = {path: path.read_text("utf-8") for path in [*ROOT.glob("*.md"), *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {path.name: re.findall(r"(?s)```python\n(.*?)```", text) for path, text in PAGES.items()}


def convert_heading_to_anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_python_examples_run(page, tmp_path, monkeypatch):
    """The examples run verbatim, so short settings are bound to the names that they use. The video is short too."""
    monkeypatch.chdir(tmp_path)
    tracking = RefinementSettings(keypoint_steps=40, silhouette_steps=20)
    settings = Settings(tracked_frames=8, views=8, splats=2000, steps=40, fine_share=0, tracking=tracking)
    monkeypatch.setitem(PRESETS, "draft", settings)
    monkeypatch.setattr(splatkin, "InsetGAN", partial(splatkin.InsetGAN, settings=InsetGANSettings(steps_per_round=1)))
    Path("examples").mkdir()
    frames = open_capture(SAMPLE_VIDEO).primary.downscale(3).read(range(8))
    write_video("examples/turn.mp4", [frame.image for frame in frames])
    for example in EXAMPLES[page]:
        exec(compile(example, page, "exec"), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = page.parent / relative_path if relative_path else page
        assert target.exists(), relative_path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text("utf-8"))
            assert anchor in map(convert_heading_to_anchor, headings), f"{relative_path}#{anchor}"
