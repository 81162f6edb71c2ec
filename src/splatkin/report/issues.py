"""The issues that a diagnosis can report, with their texts."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class IssueCode(StrEnum):
    EXCLUDED_SHOTS = "excluded_shots"
    UNDEREXPOSED = "underexposed"
    PERSON_NOT_FOUND = "person_not_found"
    OUTLIER_FRAMES = "outlier_frames"
    EXPOSURE_DRIFT = "exposure_drift"
    CAMERA_MOTION = "camera_motion"
    UNSEEN_SIDES = "unseen_sides"
    UNSEEN_PARTS = "unseen_parts"
    LOW_RESOLUTION = "low_resolution"
    HANDS_NEAR_BODY = "hands_near_body"
    INCONSISTENT_VIEWS = "inconsistent_views"
    FIT_FAILED = "fit_failed"


# A format string over the issue's values, and the hint.
_TEXTS = {
    IssueCode.EXCLUDED_SHOTS: (
        "{description}",
        "Film one continuous shot, or choose a shot with --start and --end.",
    ),
    IssueCode.UNDEREXPOSED: (
        "The footage is underexposed, and was brightened {gain:.1f} times.",
        "Use more light, or raise the exposure.",
    ),
    IssueCode.PERSON_NOT_FOUND: (
        "The person was not found in {ranges}. Their motion there is interpolated.",
        "Stay in view.",
    ),
    IssueCode.OUTLIER_FRAMES: (
        "Left out {ranges}, which did not match the other frames.",
        "Let nothing pass in front of the person, and move slowly.",
    ),
    IssueCode.EXPOSURE_DRIFT: (
        "Compensated a drift of {exposure_range:.0%} in exposure or white balance.",
        "Lock the exposure and white balance.",
    ),
    IssueCode.CAMERA_MOTION: (
        "The camera moved, so the motion is relative to it.",
        "A static camera gives cleaner outlines.",
    ),
    IssueCode.UNSEEN_SIDES: (
        "Never seen: the {sides}. Those regions take the colors of their surroundings.",
        "Turn all the way around.",
    ),
    IssueCode.UNSEEN_PARTS: (
        "Hardly seen: the {parts}. Their shape and colors are estimated.",
        "Film from head to feet.",
    ),
    IssueCode.LOW_RESOLUTION: (
        "The person is only about {height_px:.0f} pixels tall.",
        "Move closer, or film at a higher resolution.",
    ),
    IssueCode.HANDS_NEAR_BODY: (
        "The hands stay close to the body, and may leave color on it.",
        "Hold the arms away from the body.",
    ),
    IssueCode.INCONSISTENT_VIEWS: (
        "The fit failed: in {inconsistent_fraction:.0%} of the frames, a large part of the person looks different "
        "from the other frames.",
        "Film one person in one outfit, in steady light, or choose such a part with --start and --end.",
    ),
    IssueCode.FIT_FAILED: (
        "The fit failed: in the median frame, the avatar's outline overlaps the person's by {mask_iou:.0%}, "
        "and {outlier_fraction:.0%} of its pixels are wrong.",
        "Film one person in one outfit, in steady light. Check any masks, poses and camera that you gave.",
    ),
}


@dataclass(frozen=True)
class Issue:
    code: IssueCode
    values: Mapping[str, Any] = field(default_factory=dict)

    @property
    def message(self) -> str:
        values = {name: ", ".join(value) if isinstance(value, list) else value for name, value in self.values.items()}
        return _TEXTS[self.code][0].format_map(values)

    @property
    def hint(self) -> str:
        """What to change in the next recording."""
        return _TEXTS[self.code][1]
