"""The handlers of `splatkin bapps`. They import the library on use, because it imports PyTorch."""

from splatkin.cli.json_output import JsonFlag, format_bapps_json
from splatkin.pipeline.options import BappsScoreOptions, BappsTrainOptions


def run_score(options: BappsScoreOptions, json: JsonFlag = False) -> str:
    from splatkin.pipeline.bapps import score_bapps

    scores = score_bapps(**vars(options))
    return format_bapps_json(scores) if json else str(scores)


def run_train(options: BappsTrainOptions) -> str:
    from splatkin.pipeline.bapps import train_lpips

    train_lpips(**vars(options))
    return f"Wrote {options.output}"
