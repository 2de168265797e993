"""Every method. No other code goes by their names."""

from mlxq.methods import gptq, imatrix, rtn
from mlxq.methods.hessians import error_left
from mlxq.methods.method import Method
from mlxq.runtime import OptionError, choices

_ROWS = (
    Method("imatrix", imatrix.solve, {"importance"}),
    Method("rtn", rtn.solve, seconds=4),
    Method(
        "gptq",
        gptq.solve,
        {"batches"},
        sequential=True,
        seconds=400,
        loss_db=6,
        may_be_worse_than_rounding=True,
        scratch=gptq.scratch_bytes,
        error_left=error_left,
    ),
)
METHODS = {method.name: method for method in _ROWS}
# The usual one, and the one that needs to know nothing of a model's inputs.
USUAL, PLAIN = METHODS["imatrix"], METHODS["rtn"]


def find_method(name: str | None) -> Method:
    """The one of this name, or else the usual one."""
    if name is None:
        return USUAL
    if name not in METHODS:
        raise OptionError(f"unknown method {name!r}; choose from {choices(METHODS)}")
    return METHODS[name]
