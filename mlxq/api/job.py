"""The stages of one conversion, and what they hand to each other."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import mlx.core as mx

from mlxq.api import checkpoint as writing
from mlxq.api import plans as planning
from mlxq.api import tuning as distilling
from mlxq.api.budget import Budget
from mlxq.api.checks import quick_check, warn_of_lost_adapter, warn_of_wiped_layers
from mlxq.api.reports import Description
from mlxq.api.samples import Calibration, running_the_model
from mlxq.api.verification import (
    Agreement,
    NotLoadable,
    verify_layout,
    verify_reading,
    verify_result,
)
from mlxq.methods.driver import shared_layers
from mlxq.methods.gptq import gptq_layers, scratch_bytes
from mlxq.methods.method import Piece, round_layers
from mlxq.methods.sensitivity import layer_losses
from mlxq.methods.statistics import Probe
from mlxq.output.files import write_files
from mlxq.output.journal import journal
from mlxq.output.shards import Layout, open_shards
from mlxq.output.staging import Stage
from mlxq.plan import precision
from mlxq.plan.plan import Plan
from mlxq.plan.rules import parse_scheme, scheme_text
from mlxq.quality.divergence import SCORERS
from mlxq.quality.layers import layer_errors
from mlxq.quality.report import Report, library_versions
from mlxq.runtime.errors import QuantizationError, RankError
from mlxq.runtime.ranks import ALONE, Ranks
from mlxq.runtime.streams import as_batches
from mlxq.runtime.wording import some_of
from mlxq.tensor.dtypes import FLOATS, dtype_name
from mlxq.tensor.lazy import LazyTensor
from mlxq.tensor.scheme import Scheme


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()


class Job:
    """Creating one makes the plan, from the source's headers alone."""

    def __init__(self, about: Description, calibration: Calibration, ranks: Ranks) -> None:
        self.about, self.calibration, self.ranks = about, calibration, ranks
        self.opened, self.options, self.progress = about.opened, about.options, about.progress
        self.probe: Probe | None = None
        self.allocates = self.options.has_budget
        tensors, asked = self.opened.model.tensors.values(), self.options.dtype
        about.dtype = FLOATS[dtype_name(asked)] if asked else precision.stored_dtype(tensors)
        self.narrows = about.dtype == mx.float32 and not asked and not self.options.dequantize
        if self.narrows:
            about.dtype = mx.float16
        self.plan = planning.make_plan(self.opened, self.options, about.dtype)
        if self.options.has_budget and (largest := self._budget().check()):
            self.plan, self.allocates = largest, False
            self.progress.note(
                f"--max-size {self.options.max_size} is more than the model can fill, so it gets "
                f"the finest scheme, {largest.default}."
            )
        if dropped := self.opened.binding.dropped:
            self.progress.note(f"Dropping tensors that the model does not use: {some_of(dropped)}.")
        if not self.options.scheme.is_integer and self.options.method is None:
            self.progress.note(f"{self.options.scheme} has no grid to search: rounding to nearest.")
        if not self.plan.solved and (self.options.method or self.options.calibration):
            self.progress.warn("The source's codes are kept, so no method has anything to solve.")

    def _budget(self) -> Budget:
        free = planning.free_layers(self.opened, self.options, self.plan)
        return Budget(self.plan, self.options, free, self.about.most_other_bytes)

    def dry_run(self) -> Report:
        if self.narrows:
            self.progress.note("The source is float32: it becomes float16, or bfloat16 if it must.")
        if self.allocates:
            self.progress.note("This plan only shows the size: the real one needs the weights.")
            budget = self._budget()
            self.plan = budget.with_schemes(budget.fill(budget.guessed_choices()))
        return self.about.report(self.plan, {})

    def calibrate(self) -> None:
        needed = self.options.calibrates and bool(self.plan.solved)
        if needed or self.narrows or self.options.must_run_the_model:
            self.probe = self.calibration.probe(find_peak=self.narrows)
        if needed and self.probe is None:
            self.about.method = "rtn"
        if self.narrows:
            weights = precision.largest_weight(self.opened.model.tensors.values())
            peak, why = max(weights, self.probe.peak if self.probe else 0), ""
            if peak > precision.NEAR_OVERFLOW:
                self.about.dtype, why = mx.bfloat16, f", as values of {peak:.3g} endanger float16"
                self.plan = planning.with_dtype(self.plan, self.opened, mx.bfloat16)
            dtype = dtype_name(self.about.dtype)
            self.progress.note(f"Casting the float32 source to {dtype}{why}.")

    def _bytes_on_disk(self, plan: Plan) -> int:
        keeps_files = self.ranks.leads or self.options.distill
        return Layout(plan.stored()).nbytes * keeps_files + self._other_bytes * self.ranks.leads

    @cached_property
    def _other_bytes(self) -> int:
        """Roughly, which is much quicker than making the files."""
        return sum(map(len, self.opened.companions().values())) + 1000 * len(self.plan.tensors)

    def _check_space(self, stage: Stage) -> None:
        scratch = 0
        if self.about.method == "gptq" and self.plan.solved and not stage.earlier_work():
            windows = self.calibration.gptq_stand_ins()
            with running_the_model("on the calibration text"):
                batches = as_batches(self.ranks.share(windows) or windows[:1])
                scratch = scratch_bytes(self.opened.model, self.plan.solved, batches)
        stage.check_space(self._bytes_on_disk(self.plan), scratch)

    def _solve(
        self, plan: Plan, finished: Mapping[str, LazyTensor], stage: Stage, trial: bool = False
    ) -> Iterator[Piece]:
        """A trial runs on this rank alone, and solves each layer as if the others stayed float."""
        model, ranks = self.opened.model, ALONE if trial else self.ranks
        weights = writing.by_layer(writing.planned_tensors(model, plan), plan)
        schemes = {path: scheme for path, scheme in plan.solved.items() if path not in finished}
        importance = self.probe.importance if self.probe and self.about.method != "rtn" else None
        if self.about.method == "gptq" and schemes:
            self.about.layers_by_rank = [len(schemes)] * ranks.size
            # Aiming these at the head's outputs would spoil the table that shares their codes.
            tied = {path: schemes.pop(path) for path in plan.copies.values() if path in schemes}
            kept = {path: weights[path] for path, x in plan.layers.items() if x.keeps_codes}
            windows = self.calibration.gptq_windows
            batches = as_batches(ranks.share(windows) or windows[:1])
            yield from gptq_layers(
                model,
                weights,
                schemes,
                batches,
                self.progress,
                ranks,
                finished=kept | dict(finished),
                sequential=not trial,
                scratch=stage.scratch,
                check_space=lambda extra: stage.check_space(self._bytes_on_disk(plan), extra),
            )
            yield from round_layers(weights, tied, importance)
            return
        counts = [len(replace(ranks, rank=r).share(list(schemes))) for r in range(ranks.size)]
        self.about.layers_by_rank = counts
        self.progress.stage("Quantizing", sum(weights[path].size for path in schemes))
        yield from shared_layers(
            lambda own: round_layers(weights, own, importance), plan, schemes, ranks
        )

    def _measured_schemes(self, budget: Budget, stage: Stage) -> dict[str, Scheme]:
        assert self.probe
        model, trial = self.opened.model, budget.trial_plan().only(budget.free)
        layout = Layout(trial.stored())
        stage.check_space(layout.nbytes)
        with stage.scratch_folder() as folder:
            with open_shards(folder, layout) as writer:
                pieces = self._solve(trial, {}, stage, trial=True)
                writing.write_pieces(writer, trial, pieces, lambda _: None, self.progress)
            batches = [self.calibration.sensitivity_batch()]
            tried, scorer = (
                writing.written_layers(folder, trial),
                SCORERS[str(self.opened.architecture.output)],
            )
            losses = layer_losses(model, tried, batches, scorer, self.progress)
        weights = writing.by_layer(writing.planned_tensors(model, trial), trial)
        return budget.fill(budget.choices(losses, weights, self.probe.importance))

    def allocate(self, stage: Stage) -> None:
        budget = self._budget()
        if self.about.method == "gptq":
            _ = self.calibration.gptq_windows  # The ranks sample these together.
        schemes = self._measured_schemes(budget, stage) if self.ranks.leads else {}
        chosen = self.ranks.from_leader({path: scheme_text(s) for path, s in schemes.items()})
        self.plan = budget.with_schemes({p: parse_scheme(text, None) for p, text in chosen.items()})

    def _identity(self) -> dict[str, str]:
        """What must be the same for an interrupted run to be resumed."""
        return {
            "source": _digest(self.opened.fingerprint()),
            "settings": _digest((self.about.settings(self.plan), self.plan)),
            "calibration text": _digest(self.calibration.documents),
            "library versions": _digest((library_versions(), mx.default_device())),
        }

    def check_ranks_agree(self) -> None:
        own = self._identity() | {
            "source": _digest(writing.samples_of(self.opened.model)),
            "library versions": library_versions().get("mlxq", ""),
        }
        for rank, other in enumerate(self.ranks.gather(own)):
            if differing := [key for key in own if own[key] != other[key]]:
                raise RankError(
                    f"ranks {self.ranks.rank} and {rank} differ in their {differing[0]}"
                )

    def write(self, stage: Stage) -> None:
        plan, layout = self.plan, Layout(self.plan.stored())
        # Other ranks would lack the finished layers, which these methods build on.
        builds_on_layers = self.about.method == "gptq" or self.options.distill
        resumable = self.ranks.size == 1 or not builds_on_layers
        with (
            journal(stage, self._identity(), layout.sizes, self.progress, resumable) as record,
            open_shards(stage.checkpoint, layout) as writer,
        ):
            stage.check_space(self._bytes_on_disk(plan))
            write_files(stage.checkpoint, self.about.model_files(plan))
            if self.ranks.leads and self.about.method != "rtn":
                verify_layout(self.opened.architecture, stage.checkpoint, self.opened.model.tensors)
            done = set(self.ranks.from_leader(sorted(record.done)))
            tensors = writing.planned_tensors(self.opened.model, plan)
            written = writing.written_layers(stage.checkpoint, plan) if done else {}
            finished = {path: layer for path, layer in written.items() if f"{path}.weight" in done}
            keeps_files = self.ranks.leads or self.options.distill
            if keeps_files:
                left = {name: tensor for name, tensor in tensors.items() if name not in done}
                writing.copy_unsolved(writer, plan, left, record.add, self.progress)
            pieces = self._solve(plan, finished, stage)
            if keeps_files:
                writing.write_pieces(writer, plan, pieces, record.add, self.progress)
            else:
                for piece in pieces:
                    self.progress.advance(math.prod(piece.rows.shape))

    def distill(self, stage: Stage) -> dict[str, mx.array]:
        batches, seed = self.calibration.distillation_batches, self.options.seed or 0
        self.about.distillation, tuned = distilling.distill_staged(
            self.opened, stage, self.plan, batches, seed, self.ranks, self.progress
        )
        return tuned

    def verify_source(self) -> int | None:
        """How many tensors the stock loader confirmed, or None if it cannot read the source."""
        try:
            return self._counted(verify_reading(self.opened.base), "source")
        except NotLoadable as error:
            library = self.opened.architecture.library
            self.progress.note(f"The source is not compared with {library}'s view of it: {error}.")
            return None

    def _counted(self, agreement: Agreement, side: str) -> int:
        if agreement.unread:
            self.progress.note(
                f"Of the {side}'s {some_of(agreement.unread)} only the shape is verified: the "
                "stock loader would have to read too much at once."
            )
        return agreement.compared

    def measure(self, stage: Stage, tuned: dict[str, mx.array], confirmed: int | None) -> Report:
        opened, plan = self.opened, self.plan
        written = writing.written_layers(stage.checkpoint, plan)
        meant = writing.planned_tensors(opened.model, plan)
        meant |= {name: LazyTensor.of(array) for name, array in tuned.items() if name in meant}
        meant |= {f"{path}.weight": layer for path, layer in written.items()}
        agreement = verify_result(opened.architecture, stage.checkpoint, meant)
        errors = layer_errors(
            writing.by_layer(opened.model.tensors, plan),
            written,
            self.probe.importance if self.probe else {},
            self.options.exact_errors,
            self.progress,
        )
        report = self.about.report(plan, errors)
        report.verified = {"source": confirmed, "result": self._counted(agreement, "result")}
        warn_of_wiped_layers(report, plan, self.progress)
        if opened.adapter:
            warn_of_lost_adapter(opened, meant, self.progress)
        if self.options.check or (self.options.check is None and self.about.method != "rtn"):
            report.check = quick_check(opened, stage.checkpoint, report, self.progress)
        return report

    def run(self, stage: Stage) -> Report:
        self._check_space(stage)
        if self.options.distill:
            distilling.check_room(self.plan)
        confirmed = self.verify_source() if self.ranks.leads else None
        self.calibrate()
        if self.ranks.size > 1:
            self.check_ranks_agree()
        if self.allocates:
            self.allocate(stage)
        try:
            self.write(stage)
            tuned = self.distill(stage) if self.options.distill else {}
            if not self.ranks.leads:
                self.ranks.gather(None)
                return replace(self.about.report(self.plan, {}), output=None)
            report = self.measure(stage, tuned, confirmed)
        except QuantizationError:  # The same job would fail in the same way.
            stage.discard()
            raise
        write_files(stage.checkpoint, self.about.report_files(report, self.plan))
        self.ranks.gather(None)  # So that every rank ends well only if all of them do.
        stage.publish()
        return report
