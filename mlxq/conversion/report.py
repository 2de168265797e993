"""Making a checkpoint's files other than weights: its config, tokenizer, report and card."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from mlxq.calibration.cache import digest
from mlxq.conversion.commands import best_command, budget_command, public_arguments
from mlxq.conversion.fitting import bytes_per_token, fit_target, memory_by_context
from mlxq.conversion.result import Result
from mlxq.conversion.sizes import Size
from mlxq.model.arch.advice import tower_layers
from mlxq.model.arch.drafter import DRAFT
from mlxq.model.arch.opening import PROCESSOR, TEMPLATE, TOKENIZER
from mlxq.model.arch.result_config import result_config
from mlxq.model.engine.layers import parts_of
from mlxq.plan.plan import Plan
from mlxq.publishing.card.model_card import model_card
from mlxq.quality.behaviour import CALLS_TOOL, SOURCE_CALLS_TOOL
from mlxq.quality.layers import LayerError
from mlxq.quality.metrics import HEAD_KL
from mlxq.quality.report import Report, figure, layer_reports, with_placeholders
from mlxq.runtime import Silence
from mlxq.source.binding import BoundModel
from mlxq.storage.formats.cards.card import CARD
from mlxq.storage.formats.checkpoint_files import with_files
from mlxq.storage.formats.local_paths import without_local_paths
from mlxq.storage.formats.manifest import Manifest
from mlxq.storage.formats.recipe import RECIPE
from mlxq.storage.formats.source import CONFIG, REPORT
from mlxq.storage.formats.text import json_bytes
from mlxq.storage.output.files import recipe_bytes
from mlxq.storage.output.shards import Layout
from mlxq.tensor.dtypes import dtype_name

# Space for what distillation, several ranks or another kind of check add to the report and card.
_SPARE_BYTES = 300
# Space for what an upload's evaluation adds.
_EVALUATION_BYTES = 8000
_LONGEST_FLOAT = -1.2345e-10
_LONGEST_DB = -12.345
_DIGEST_LENGTH = 16


def short_digest(data: object) -> str | None:
    return None if data is None else digest(data)[:_DIGEST_LENGTH]


def model_files(opened: BoundModel, plan: Plan) -> dict[str, bytes]:
    """Return the files that a loader needs in addition to the shards."""
    config = result_config(opened.float_config, opened.model.layers, plan)
    return without_local_paths(
        opened.task.origin.result_companions() | {CONFIG: json_bytes(config)}
    )


@dataclass(frozen=True)
class Settings:
    """How a checkpoint was made.

    Attributes:
        given: The options that affect its weights. Each path is cut to its last component.
        adapter_repo: The Hub id of its adapter. Unlike a local name, that can be published.
    """

    method: str
    given: dict[str, Any]
    adapter_repo: str | None

    def with_file_names(self, plan: Plan) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        if plan.default:
            settings["method"] = self.method if plan.solved else "repack"
            settings |= plan.default.mlx_arguments()
        settings["dtype"] = dtype_name(plan.dtype)
        settings |= self.given
        if plan.draft:
            settings["draft"] = "beside"
        return settings

    def public(self, plan: Plan) -> dict[str, Any]:
        """Return the settings for the report and the card, without any local file names."""
        settings = self.with_file_names(plan)
        if self.adapter_repo:
            settings["adapter"] = self.adapter_repo
        return with_placeholders(settings)


@dataclass(frozen=True)
class Reporter:
    """Builds one checkpoint's report, card, recipe and manifest from the results of the stages.

    Attributes:
        dropped: The source's tensors that are left out.
    """

    opened: BoundModel
    size: Size
    settings: Settings
    dropped: list[str]

    @property
    def manifest(self) -> Manifest:
        """The checkpoint's manifest, before its files are listed."""
        return Manifest(self.opened.lineage().with_repos([self.size.options.base_model]))

    def report(
        self, result: Result, draft_errors: Mapping[str, LayerError] | None = None
    ) -> Report:
        """Return the report. `draft_errors` uses the layer names of the head's own folder."""
        plan = result.plan
        source = self.opened.source
        task = self.opened.task
        shard_bytes = Layout(plan.stored()).nbytes
        layers = layer_reports(plan, result.errors)
        if plan.draft:
            errors = {DRAFT + path: error for path, error in (draft_errors or {}).items()}
            layers += layer_reports(plan.draft, errors)

        report = Report(
            source=self.opened.public_name,
            source_commit=source.folder.commit,
            task=task.name,
            settings=self.settings.public(plan),
            parameters=plan.parameters,
            source_bytes=source.nbytes,
            output_bytes=shard_bytes,
            layers=layers,
            dropped=self.dropped,
            check=result.check,
            check_failed=result.check_failed,
            output=self.size.output,
            notes=result.log.notes,
            warnings=result.log.warnings,
            library=task.library,
            context_limit=self.opened.ignored_setting,
            command=task.command,
            memory=memory_by_context(self.opened, plan, self.size),
            arguments=public_arguments(self.opened, self.size),
            read_bytes=bytes_per_token(self.opened, plan),
        )
        report.budget_command = budget_command(report, self.opened, self.size)
        report.best_command = best_command(plan, self.opened, self.size)
        if (memory := self.size.options.fit) is not None:
            report.fit = fit_target(self.opened, plan, self.size, memory).fit(shard_bytes)
        if result.tuned:
            report.distillation = figure(asdict(result.tuned.outcome))
        if len(result.layers_by_rank) > 1:
            report.layers_by_rank = result.layers_by_rank
        if result.errors:
            report.errors_from = "exact" if self.size.options.exact_errors else "sample"
        if result.stock:
            report.verified = {"source": result.source_tensors, "result": result.stock.tensors}
            report.opened = result.stock.opened
        return report

    def files(self, plan: Plan, report: Report) -> dict[str, bytes]:
        """Return the report, the card and any recipe as files."""
        opened = self.opened
        name = self.size.options.upload_repo or self.size.output.name
        base_model = self.size.options.base_model or opened.folder.repo_id
        card = model_card(report, name, opened.task.usage, opened.inherited, base_model)
        files = {REPORT: report.to_json(), CARD: card.to_bytes()}
        if self.size.options.has_budget or self.size.options.recipe is not None:
            files[RECIPE] = recipe_bytes(plan, self.settings.method)
        return files

    def _longest_report(self, plan: Plan) -> Report:
        """Return a report in which every figure has its longest possible form."""
        check: dict[str, Any] = dict.fromkeys(("kl", "top1", "source_ppl"), _LONGEST_FLOAT)
        check[HEAD_KL] = _LONGEST_FLOAT
        check |= {"source_works": False, "tokens": 10**4, "damaged": True}
        check |= {CALLS_TOOL: False, SOURCE_CALLS_TOOL: True}
        towers = tower_layers(self.opened.model.module, plan.layers)
        if unmeasured := parts_of(plan.quantized.keys() & towers, plan.layers.keys() - towers):
            check["unmeasured"] = unmeasured
        errors: dict[str, Any] = dict.fromkeys(("mse", "rmse", "max_error"), _LONGEST_FLOAT)
        errors |= dict.fromkeys(("sqnr_db", "weighted_sqnr_db"), _LONGEST_DB)
        report = self.report(Result(plan, Silence(), check=check))
        return replace(
            report,
            layers=[replace(layer, **errors, rows_measured=10**5) for layer in report.layers],
            errors_from="sample",
            calibration_digest="0" * _DIGEST_LENGTH,
            verified={"source": 10**5, "result": 10**5},
            opened=[TOKENIZER, PROCESSOR, TEMPLATE],
        )

    def most_other_bytes(self, plan: Plan) -> int:
        """Return an upper bound for the total size of the files other than the shards."""
        layout = Layout(plan.stored())
        files = model_files(self.opened, plan) | self.files(plan, self._longest_report(plan))
        files[layout.index_name] = layout.index()
        manifest = with_files(self.manifest, [*files, *layout.sizes], files.__getitem__)
        spare = _SPARE_BYTES + (_EVALUATION_BYTES if self.size.options.upload_repo else 0)
        return sum(map(len, files.values())) + len(manifest.to_bytes()) + spare
