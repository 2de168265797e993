"""The table of methods. No other code refers to a method by name."""

from dataclasses import replace

from mlxq.methods import imatrix, rtn
from mlxq.methods.gptq import sequential
from mlxq.methods.learned import sequential as learned
from mlxq.methods.method import Method
from mlxq.runtime import OptionError, choices

DEFAULT = Method(
    "imatrix",
    imatrix.solve,
    needs={"importance", "hessians", "conversations"},
    error_left=imatrix.error_left,
)
RTN = Method("rtn", rtn.solve, keeps_grids=False)
_GPTQ = Method(
    "gptq",
    sequential.solve,
    solve_rest=imatrix.solve,
    needs={"batches", "conversations"},
    sequential=True,
    loss_db=6,
    scratch=sequential.scratch_bytes,
    memory=sequential.memory_bytes,
    may_be_worse_than_rounding=True,
)
BEST = replace(
    _GPTQ,
    name="learned",
    solve=learned.solve,
    tokens=32_768,
    scratch=learned.scratch_bytes,
    memory=learned.memory_bytes,
)
METHODS = {method.name: method for method in (DEFAULT, RTN, _GPTQ, BEST)}


def find_method(name: str | None) -> Method:
    """Return the method of this name, or the default for None."""
    if name is None:
        return DEFAULT
    if name not in METHODS:
        raise OptionError(f"unknown method {name!r}; choose from {choices(METHODS)}")
    return METHODS[name]
