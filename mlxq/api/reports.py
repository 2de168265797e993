"""Everything in a checkpoint that is not a weight: config, tokenizer, report and card."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import mlx.core as mx

from mlxq.api.evaluate import parts_of
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.arch import config as configs
from mlxq.arch.advice import tower_layers
from mlxq.formats.recipe import RECIPE
from mlxq.formats.source import CONFIG, REPORT
from mlxq.formats.text import json_bytes
from mlxq.hub.card import CARD, model_card, source_metadata
from mlxq.output.files import recipe_bytes
from mlxq.output.shards import Layout
from mlxq.plan.plan import Plan
from mlxq.quality.layers import LayerError
from mlxq.quality.report import Report, layer_reports
from mlxq.runtime.progress import Progress
from mlxq.tensor.dtypes import dtype_name

# For what only distillation and several ranks add to the report and the card.
_SPARE_BYTES = 300


@dataclass
class Description:
    """`method` and `dtype` are those really used, which calibration may yet change."""

    opened: OpenModel
    options: ConvertOptions
    output: Path
    method: str
    dtype: mx.Dtype
    progress: Progress
    distillation: dict[str, Any] | None = None
    layers_by_rank: list[int] | None = None

    def settings(self, plan: Plan) -> dict[str, Any]:
        method = self.method if plan.solved else "repack"
        scheme = {"method": method, **plan.default.mlx_arguments()} if plan.default else {}
        return scheme | {"dtype": dtype_name(self.dtype)} | self.options.recorded()

    def report(self, plan: Plan, errors: dict[str, LayerError]) -> Report:
        source, by_rank = self.opened.source, self.layers_by_rank
        return Report(
            source=source.folder.repo_id or source.name,
            source_commit=source.folder.commit,
            task=self.opened.architecture.task,
            settings=self.settings(plan),
            parameters=plan.parameters,
            source_bytes=source.nbytes,
            output_bytes=Layout(plan.stored()).nbytes,
            layers=layer_reports(plan, errors),
            dropped=self.opened.binding.dropped,
            errors_from=("exact" if self.options.exact_errors else "sample") if errors else None,
            distillation=self.distillation,
            layers_by_rank=by_rank if by_rank and by_rank[1:] else None,
            library=self.opened.architecture.library,
            output=self.output,
            notes=self.progress.notes,
            warnings=self.progress.warnings,
        )

    def model_files(self, plan: Plan) -> dict[str, bytes]:
        """What a loader needs beside the shards."""
        entries = self.opened.architecture.quantization_entries(self.opened.model.module, plan)
        config = configs.for_output(self._config, self.dtype) | entries
        return self.opened.companions() | {CONFIG: json_bytes(config)}

    @cached_property
    def _config(self) -> configs.Config:
        return self.opened.architecture.output_config(self.opened.model.module, self.dtype)

    @cached_property
    def _inherited(self) -> dict[str, Any]:
        return source_metadata(self.opened.source, self.progress)

    def report_files(self, report: Report, plan: Plan) -> dict[str, bytes]:
        base_model = self.options.base_model or self.opened.folder.repo_id
        name = self.options.upload_repo or self.output.name
        card = model_card(report, name, self._inherited, base_model)
        files = {REPORT: report.to_json(), CARD: card.encode(errors="replace")}
        if self.options.has_budget or self.options.recipe:
            files[RECIPE] = recipe_bytes(plan, self.method)
        return files

    def most_other_bytes(self, plan: Plan) -> int:
        """An upper bound for all the files but the shards, with every figure at its longest."""
        report, long = self.report(plan, {}), -1.2345e-10
        figures: dict[str, Any] = dict.fromkeys(("mse", "rmse", "max_error"), long)
        figures |= dict.fromkeys(("sqnr_db", "weighted_sqnr_db"), -12.345)
        report.layers = [replace(x, **figures, rows_measured=10**5) for x in report.layers]
        report.errors_from = "sample"
        report.check = {"kl": long, "top1": long, "tokens": 10**4, "damaged": True}
        report.check |= {"source_ppl": long, "source_works": False}
        if towers := tower_layers(self.opened.model.module, plan.quantized):
            report.check["unmeasured"] = parts_of(
                towers, plan.layers.keys() - tower_layers(self.opened.model.module, plan.layers)
            )
        report.verified = {"source": 10**5, "result": 10**5}
        files = self.model_files(plan) | self.report_files(report, plan)
        return sum(map(len, files.values())) + len(Layout(plan.stored()).index()) + _SPARE_BYTES
