"""`gridsight eval`."""

import json
import logging
from pathlib import Path
from typing import Any, Dict, List, Optional

from typer import Argument, Option
from typing_extensions import Annotated

from gridsight.cli.options import with_model_options
from gridsight.core.errors import InputError, SettingsError
from gridsight.settings.model import ModelSettings

log = logging.getLogger(__name__)

_HEADINGS = {
    heading.lower(): heading for heading in ("Right", "Extra", "Missed", "Precision", "Recall", "F1", "AP50", "AP")
}


@with_model_options
def eval(
    settings: ModelSettings,
    data: Annotated[Path, Argument(help="A KITTI or COCO folder, or a COCO .json file.")],
    images: Annotated[Optional[Path], Option(metavar="FOLDER", help="The photos, if they are kept elsewhere.")] = None,
    alias: Annotated[Optional[List[str]], Option(metavar="DATA=MODEL", help="Pair two labels; repeatable.")] = None,
    iou: Annotated[float, Option(min=0.01, max=1, help="The overlap that makes a box right.")] = 0.5,
    output: Annotated[Path, Option(metavar="FOLDER", help="For the report, plot and drawings.")] = Path("evaluation"),
    worst: Annotated[int, Option(min=0, max=999, help="How many of the worst photos to draw.")] = 10,
    tune: Annotated[Optional[Path], Option(metavar="FILE", help="Write tuned settings to this new file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Score a model on labelled photos, or tune its thresholds and clustering to them."""
    from gridsight.core.progress import working
    from gridsight.media.datasets import read_dataset
    from gridsight.pipeline.detector import Detector
    from gridsight.pipeline.evaluation import tune as tuner
    from gridsight.pipeline.evaluation.exam import Exam
    from gridsight.pipeline.evaluation.report import Report

    if tune and tune.exists():
        raise SettingsError(f"{tune} exists; --tune writes a new file, so name another or remove it")
    aliases = {theirs.strip(): ours.strip() for theirs, _, ours in (pair.partition("=") for pair in alias or [])}
    dataset = read_dataset(data, images)
    summary: Dict[str, Any] = {"version": 1}
    with Detector(settings) as detector:
        exam = Exam.of(dataset, detector.labels, aliases)
        output.mkdir(parents=True, exist_ok=True)
        with working(f"running {detector.model.name} on {len(exam.photos)} photos"):
            tuning = tuner.tune(detector, exam, iou) if tune else None
            report = Report(tuning.after if tuning else exam.sit(detector), exam.scored, iou)
    if tune and tuning:
        tuner.write_settings(tune, settings, tuning, detector.labels)
        summary["tuning"] = {
            "photos": tuning.photos_used,
            "rules": {detector.labels[class_id]: rules for class_id, rules in tuning.rules.items()},
            "before": Report(tuning.before, exam.scored, iou).to_dict(),
        }
        log.info("tuned on %d photos; use the result with --config %s", tuning.photos_used, tune)

    report.write_plot(output / "precision-recall.svg")
    summary.update(report.to_dict(), worst=report.draw_worst(output, worst), model=detector.model.description)
    summary["failed"] = {str(path): reason for path, reason in exam.failures.items()}
    text = json.dumps(summary, indent=2)
    (output / "report.json").write_text(text + "\n")
    log.info("the report, the plot and the worst photos are in %s", output)
    if as_json:
        print(text)
    else:
        _print_summary(summary)
    if exam.failures:
        raise InputError(f"{len(exam.failures)} of {len(exam.photos)} photos could not be scored")


def _print_summary(summary: Dict[str, Any]) -> None:
    if "tuning" not in summary:
        _print_table(summary, "photos")
        return
    before = summary["tuning"]["before"]
    _print_table(before, "photos left out of the tuning, before")
    _print_table(summary, "photos left out of the tuning, after")
    for label, rules in summary["tuning"]["rules"].items():
        print(f"{label}: " + ", ".join(f"{key} {value}" for key, value in rules.items()))
        if (summary["classes"][label]["f1"] or 0) < (before["classes"][label]["f1"] or 0):
            log.warning("'%s' does worse on the photos left out: keep its settings, or tune on more photos", label)


def _print_table(scores: Dict[str, Any], photos: str) -> None:
    def cell(value: Any) -> str:
        return f"{value:.3f}" if isinstance(value, float) else "-" if value is None else str(value)

    rows = [("Class", _HEADINGS), *scores["classes"].items()]
    if len(scores["classes"]) > 1:
        rows.append(("Mean", {"ap50": scores["ap50"], "ap": scores["ap"]}))
    width = max(len(label) for label, _ in rows)
    print(f"{scores['photos']} {photos} (IoU {scores['iou']:g})")
    for label, row in rows:
        cells = (cell(row.get(key, "")).rjust(max(len(heading), 5)) for key, heading in _HEADINGS.items())
        print(label.ljust(width), *cells, sep="  ")
    print()
