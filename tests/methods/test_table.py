import pickle
from dataclasses import replace

import mlx.core as mx
from mlx.utils import tree_flatten

import mlxq
from mlxq.calibration.head import Head
from mlxq.calibration.sets import CalibrationSet
from mlxq.calibration.statistics import gather_statistics
from mlxq.methods.driver import solve_plan
from mlxq.methods.method import Method, SolveContext, by_rows
from mlxq.methods.table import METHODS
from mlxq.model.arch.advice import take_inventory
from mlxq.plan.planner import make_plan
from mlxq.plan.request import Request
from mlxq.tensor.solvers.ranged import round_to_nearest
from tests.support.metal import each_way_of_working  # noqa: F401
from tests.support.models import TOKENS, assert_same_tensors, stock_model
from tests.support.opening import bound


def keep_the_louder_half(problem):
    def solve(path, start, rows):
        columns = problem.statistics.importance[path][0]
        return round_to_nearest(rows * (columns >= mx.median(columns)), problem.schemes[path])

    return by_rows(problem, solve, 1 << 12)


def test_a_new_method_is_a_function_and_a_row(llama, out, monkeypatch):
    monkeypatch.setitem(
        METHODS,
        "halving",
        Method("halving", keep_the_louder_half, {"importance"}, loss_db=30),
    )
    report = mlxq.convert_model(llama, out, 8, method="halving")
    assert report.settings["method"] == "halving" and report.check and report.verified["result"]
    weight = stock_model(out).layers[0].mlp.up_proj.weight
    assert (mx.abs(weight).max(0) < 1e-2).sum() == 64
    model = mlxq.quantize_model(mlxq.load(llama)[0], bits=8, method="halving")
    assert_same_tensors(out, dict(tree_flatten(model.parameters())))


def test_statistics_are_a_value_that_serves_any_scheme(llama, tmp_path):
    model = bound(llama, mlxq.Progress()).model
    calibration = CalibrationSet([TOKENS])
    head = Head.of(model, calibration, model.layers)
    needs = {"importance"}
    statistics = gather_statistics(model, calibration, needs, mlxq.Progress(), head=head)
    statistics = replace(statistics, batches=calibration.full())
    statistics, inventory = pickle.loads(pickle.dumps(statistics)), take_inventory(model, [])
    for bits, method in ((3, "gptq"), (6, "imatrix")):
        plan = make_plan(inventory, Request(mlxq.Scheme.for_mlx(bits)))
        pieces = list(
            solve_plan(model, plan, METHODS[method], statistics, SolveContext(mlxq.Progress()))
        )
        wanted = mlxq.quantize_model(
            mlxq.load(llama)[0], bits=bits, method=method, calibration=TOKENS
        )
        tensors = mlxq.quantized_tensors(wanted)
        assert len(pieces) == len(tensors)
        assert all(mx.array_equal(p.rows.codes, tensors[f"{p.path}.weight"].codes) for p in pieces)
