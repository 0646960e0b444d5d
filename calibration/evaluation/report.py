"""An evaluation as one self-contained HTML page."""

import base64
import io
import warnings
from collections.abc import Sequence
from importlib import resources

import jinja2
import matplotlib
from matplotlib.figure import Figure
from PIL import Image

from edge_uq.calibration.evaluation import charts, tables
from edge_uq.calibration.evaluation.figures import Evaluation
from edge_uq.calibration.evaluation.gate import Outcome
from edge_uq.calibration.evaluation.scoring import ScoredSets
from edge_uq.imaging.input_spec import Fit, InputSpec
from edge_uq.imaging.loading import load_input_image

_SHOWN_IMAGES = 6
_THUMBNAIL = InputSpec(height=160, width=160, fit=Fit.PAD)


def render_report(evaluation: Evaluation, scored: ScoredSets, gate: Sequence[Outcome] = ()) -> str:
    """The page holds thumbnails of twelve scored images, so it is as private as they are."""
    with matplotlib.rc_context(charts.STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawn = {
            "reliability": _chart(charts.reliability(evaluation)),
            "referral": _chart(charts.referral(evaluation)),
            "right_and_wrong": _chart(charts.right_and_wrong(scored)),
            "unfamiliarity": _chart(charts.unfamiliarity(scored)),
            "confusion": _chart(charts.confusion(evaluation)),
            "against_samples": _chart(charts.against_samples(evaluation)),
        }
    answers = sorted(zip(scored.known.images, scored.known.results, strict=True), key=lambda pair: pair[1].entropy)
    extremes = {"Most uncertain": answers[::-1][:_SHOWN_IMAGES], "Least uncertain": answers[:_SHOWN_IMAGES]}
    galleries = {
        title: [(image.example, result, _thumbnail(image.example.path.read_bytes())) for image, result in chosen]
        for title, chosen in extremes.items()
    }
    source = resources.files(__package__).joinpath("report.html").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    page = template.render(
        evaluation=evaluation,
        headline=tables.headline(evaluation),
        tables=tables.tables(evaluation),
        gate=gate,
        charts=drawn,
        galleries=galleries,
    )
    # A file name need not be valid Unicode.
    return page.encode(errors="replace").decode()


def _chart(figure: Figure) -> dict[str, object]:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=160, metadata={"Software": None})
    return {"source": _data_url("png", file), "width": round(figure.get_figwidth() * 96)}


def _thumbnail(image: bytes) -> str:
    file = io.BytesIO()
    Image.fromarray(load_input_image(image, _THUMBNAIL).pixels).save(file, "JPEG", quality=85)
    return _data_url("jpeg", file)


def _data_url(kind: str, file: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
