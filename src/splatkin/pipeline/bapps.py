"""Score and train perceptual metrics on a directory of judgments in the BAPPS layout."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from splatkin.errors import SplatkinError
from splatkin.io.write import check_output_file
from splatkin.metrics.bapps import Judgments, find_judgment_sets, train_lpips_weights
from splatkin.metrics.bapps.set_scores import ScoreTable, score_jnd_sets, score_two_afc_sets
from splatkin.metrics.lpips import LPIPS
from splatkin.option_types import Net, Regime
from splatkin.pipeline.options import BappsScoreOptions, BappsTrainOptions
from splatkin.pipeline.signatures import expand_options
from splatkin.pipeline.tables import format_table
from splatkin.splat.device import choose_device


@dataclass(frozen=True)
class BappsScores:
    """Scores from 0 to 1, by set and then by metric. A name in parentheses is an unweighted mean over sets."""

    two_afc: ScoreTable
    jnd: ScoreTable
    lpips_net: str
    lpips_variant: str

    def __str__(self) -> str:
        headings = [f"LPIPS ({self.lpips_net}, {self.lpips_variant})", "L2", "SSIM", "people"]
        tables = []
        for title, score_table in (("2AFC, %", self.two_afc), ("JND, %", self.jnd)):
            rows = [[name, *(f"{100 * score:.2f}" for score in row.values())] for name, row in score_table.items()]
            if rows:
                header = [title, *headings][: len(rows[0])]  # JND has no human score.
                tables.append(format_table([header, *rows]))
        return "\n\n".join(tables)


@expand_options(BappsScoreOptions)
def score_bapps(options: BappsScoreOptions) -> BappsScores:
    """Return the 2AFC and JND scores of LPIPS, L2 and SSIM on each set in 2afc/val and jnd/val."""
    device = choose_device(options.device, needs_rasterizer=False)
    two_afc_sets, jnd_sets = _find_sets(Path(options.directory), "val", "2afc", "jnd")
    metric = LPIPS(options.net, options.variant, weights=options.weights)
    two_afc_scores = score_two_afc_sets(two_afc_sets, metric, device)
    jnd_scores = score_jnd_sets(jnd_sets, metric, device)
    return BappsScores(two_afc_scores, jnd_scores, metric.net, metric.variant)


@expand_options(BappsTrainOptions)
def train_lpips(options: BappsTrainOptions) -> None:
    """Train LPIPS weights on all sets in 2afc/train, and write them for `LPIPS(weights=output)`."""
    if options.net not in get_args(Net):
        raise SplatkinError(f"net must be one of {', '.join(get_args(Net))}, got {options.net!r}.")
    if options.regime not in get_args(Regime):
        raise SplatkinError(f"regime must be one of {', '.join(get_args(Regime))}, got {options.regime!r}.")
    if options.epochs < 1:
        raise SplatkinError(f"epochs must be at least 1, got {options.epochs}.")
    if not 0 < options.rate <= 1:
        raise SplatkinError(f"rate must be above 0 and at most 1, got {options.rate}.")
    output_path = Path(options.output)
    check_output_file(output_path, Path(options.directory).glob("2afc/train/*/*/*"), [".safetensors"])
    device = choose_device(options.device, needs_rasterizer=False)
    [sets] = _find_sets(Path(options.directory), "train", "2afc")
    judgments = Judgments.concatenate(list(sets.values()))
    weights = train_lpips_weights(
        judgments, options.net, options.regime, options.epochs, options.rate, options.seed, device
    )
    weights.save(output_path, include_backbone=options.regime != "lin")


def _find_sets(directory: Path, split: str, *tests: Literal["2afc", "jnd"]) -> list[dict[str, Judgments]]:
    """Return the sets in `directory`/TEST/`split` for each of `tests`. Raises SplatkinError if there are none."""
    sets_by_test = [find_judgment_sets(directory, test, split) for test in tests]
    if not any(sets_by_test):
        searched = " or ".join(str(directory / test / split) for test in tests)
        raise SplatkinError(f"There are no sets of judgments in {searched}. Give the directory that contains 2afc/.")
    return sets_by_test
