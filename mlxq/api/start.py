"""From a source and options to jobs with plans. All that can be refused early is refused here."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlxq.api.budget import check_budget
from mlxq.api.draft import draft_folder, find_draft
from mlxq.api.draft_files import check_beside
from mlxq.api.job import Job
from mlxq.api.open_model import OpenModel
from mlxq.api.options import ConvertOptions
from mlxq.api.plans import plan_from_headers, refuse_early, repacks
from mlxq.output.notebook import FORGETFUL, NotebookFile
from mlxq.plan.plan import Plan
from mlxq.runtime import OptionError, Progress, Silence, SourceError
from mlxq.runtime.ranks import Ranks


def size_suffix(opened: OpenModel, options: ConvertOptions) -> str:
    if options.fit is not None:
        return f"fit-{options.fit}".replace(" ", "")
    if options.has_budget:
        return str(options.max_size or f"{options.target_bpw:g}bpw").replace(" ", "")
    if options.dequantize:
        return "float"
    if repacks(opened, options) and not options.names_a_scheme:
        return "mlx"
    scheme = options.scheme
    return f"{options.bits or scheme.bits}bit" if scheme.is_integer else scheme.dtype


def make_jobs(
    opened: OpenModel,
    sizes: Sequence[tuple[ConvertOptions, Path]],
    ranks: Ranks,
    progress: Progress,
    streams: bool = False,
) -> list[Job]:
    """One for each size and its output. They share their samples and their notebook."""
    for options, _ in sizes:
        refuse_early(opened, options)
    asked, notebook = min(sizes, key=lambda size: size[0].stays_float)[0], FORGETFUL
    if asked.statistics is not None:
        path = Path(asked.statistics).expanduser().absolute()
        folders = [folder for _, output in sizes for folder in (output, draft_folder(output))]
        if any(path.resolve().is_relative_to(folder.resolve()) for folder in folders):
            raise OptionError(f"--statistics {path} would lie in the checkpoint; put it elsewhere")
        notebook = NotebookFile(path, progress, ranks)
    sampling = asked._sampling(lambda: opened.bind().model, progress, ranks)
    samples = opened.task.samples(replace(sampling, notebook=notebook, streams=streams))
    notebook.check_calibration(samples.given)
    if asked.distill and samples.too_few_for_tuning():
        raise SourceError(
            f"{asked.calibration} holds too little for --distill, which tunes on one part and "
            "checks on another; give more, or leave --calibration out"
        )
    shared = samples, ranks, progress, asked._method, notebook
    return [Job(opened, options, output, *shared) for options, output in sizes]


def first_plan(job: Job) -> tuple[Job, Plan]:
    job = replace(job, draft=find_draft(job.opened, job.options, job.progress))
    check_budget(job, plan := plan_from_headers(job))
    return job, plan


def download(jobs: Sequence[Job]) -> None:
    """Only after a second model, made of the headers alone, has been planned without objection."""
    opened = jobs[0].opened
    twin = None if opened.source.is_downloaded else opened.twin()
    for job in jobs if twin else ():
        check_beside(*first_plan(replace(job, opened=twin or opened, progress=Silence())))
    opened.download()
