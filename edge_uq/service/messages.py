"""What the service is asked and what it answers. The OpenAPI schema is made from these."""

import base64
import io
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from fastapi import HTTPException
from fastapi.responses import JSONResponse
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from edge_uq.arrays import Pixels
from edge_uq.errors import UsageError
from edge_uq.explanation.advice import Advice
from edge_uq.explanation.drawing import overlay
from edge_uq.explanation.explanation import Explanation
from edge_uq.explanation.reasons import PLAIN_WORDS
from edge_uq.explanation.scores import Score
from edge_uq.result import Result
from edge_uq.sampling.methods import MAX_T, Method
from edge_uq.schema import first_error


class Question(BaseModel):
    """The query. FastAPI could read it for us, but that costs a sixth of all the time that HTTP adds."""

    T: int | None = Field(None, ge=1, le=MAX_T, description="The number of samples. Default: adaptive.")
    method: Method | None = Field(None, description="Default: the bundle's own.")
    seed: int = Field(0, ge=0, description="Chooses the views and masks.")
    roi: str | None = Field(None, description="`left,top,right,bottom` in pixels. Nothing outside it is looked at.")

    @classmethod
    def of(cls, query: Mapping[str, str]) -> "Question":
        # A misspelt `t=100` must not quietly get the default.
        if unknown := query.keys() - cls.model_fields.keys():
            raise UsageError(f"{min(unknown)}: no such parameter; there are {', '.join(cls.model_fields)}")
        try:
            return cls.model_validate(dict(query))
        except ValidationError as error:
            raise UsageError(first_error(error)) from error

    @classmethod
    def openapi_parameters(cls) -> list[dict[str, Any]]:
        fields = cls.model_json_schema(ref_template="#/components/schemas/{model}")["properties"]
        return [
            {"name": name, "in": "query", "description": schema["description"], "schema": schema}
            for name, schema in fields.items()
        ]

    def region(self) -> list[float] | None:
        try:
            return None if self.roi is None else [float(side) for side in self.roi.split(",")]
        except ValueError as error:
            raise UsageError("roi must be four numbers, as in roi=left,top,right,bottom") from error


class Error(BaseModel):
    error: str = Field(description="The cause, and what to do.")


def refusal(error: HTTPException) -> JSONResponse:
    return JSONResponse({"error": error.detail}, error.status_code, error.headers)


class Health(BaseModel):
    self_test: Literal["passed"] = Field(description="It has just been run on the back end.")
    bundle_sha256: str
    model: str
    version: str | None = Field(description="The one that the bundle's maker gave it.")
    update_refused: str | None = Field(description="Why the bundle that is in the folder now does not answer.")
    backend: str
    classes: tuple[str, ...]
    titles: dict[str, str] = Field(description="Each class's name in words.")
    critical: tuple[str, ...] = Field(description="The classes that must not be missed.")
    methods: tuple[Method, ...] = Field(description="Those that the bundle serves; the first is its default.")


class Words(BaseModel):
    verdict: str = Field(description="The headline of `advice`.")
    answer: str = Field(description="The answer of `advice`.")
    reasons: list[str] = Field(description="A sentence for each of the result's reasons.")


class HeatMap(BaseModel):
    target: str = Field(description="`risk` or, in a bundle that has none, the probability of the label.")
    effects: list[list[float]] = Field(description="Row by row, how far its log odds fall when a patch is covered.")
    flat: bool = Field(description="No patch matters.")
    title: str
    caption: str = Field(description="How to read the map, and what it cannot say.")
    png: str = Field(description="The map over the input image, in base64.")


class ScoreRow(BaseModel):
    score: Score
    texts: tuple[str, str] = Field(description="The value and what it must be, for display.")
    show: bool = Field(description="False if it would imply a diagnosis of a picture that is not judged.")


class Explained(BaseModel):
    result: Result
    advice: Advice = Field(description="What to do. Unless it is `judged`, show no label, risk or heat map.")
    words: Words
    titles: dict[str, str] = Field(description="Each class's name in words.")
    critical: tuple[str, ...] = Field(description="The classes that must not be missed.")
    shown_png: str = Field(description="The network's input image, in base64.")
    heat_map: HeatMap
    spread: dict[str, tuple[float, float]] = Field(
        description="By class, the samples' 5th and 95th percentile. It belongs with `raw_probabilities`."
    )
    scores: list[ScoreRow]

    @classmethod
    def of(cls, explanation: Explanation) -> "Explained":
        result, heat, advice = explanation.result, explanation.heat_map, explanation.advice
        reasons = [PLAIN_WORDS[reason] for reason in result.reasons]
        spread = np.percentile(explanation.samples, (5, 95), axis=0).T.tolist()
        return cls(
            result=result,
            advice=advice,
            words=Words(verdict=advice.headline, answer=advice.answer, reasons=reasons),
            titles=explanation.titles,
            critical=explanation.critical,
            shown_png=_png(explanation.shown),
            heat_map=HeatMap(
                target=heat.target,
                effects=heat.effects.tolist(),
                flat=heat.flat,
                title=f"What drove the {heat.subject}",
                caption=heat.caption(),
                png=_png(overlay(explanation.shown, heat)),
            ),
            spread=dict(zip(result.raw_probabilities, spread, strict=True)),
            scores=[
                ScoreRow(score=score, texts=score.texts(), show=advice.may_show(score.reason))
                for score in explanation.scores
            ],
        )


def _png(pixels: Pixels) -> str:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return base64.b64encode(file.getvalue()).decode()
