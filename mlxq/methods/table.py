"""Every method. No other code goes by their names."""

from mlxq.methods import gptq, imatrix, rtn
from mlxq.methods.method import Method
from mlxq.runtime import OptionError, choices
from mlxq.tensor.scheme import MICROSCALED, Scheme

_ROWS = (
    Method("imatrix", imatrix.solve, {"importance"}),
    Method("rtn", rtn.solve, microscaled=True),
    Method("gptq", gptq.solve, {"batches"}, sequential=True, loss_db=6, scratch=gptq.scratch_bytes),
)
METHODS = {method.name: method for method in _ROWS}
# The usual one, and the one that is left where nothing can be known of a model's inputs.
USUAL, PLAIN = METHODS["imatrix"], METHODS["rtn"]


def find_method(name: str | None, scheme: Scheme) -> Method:
    """The one of this name, or else the usual one for a model of this scheme."""
    if name is None:
        return USUAL if scheme.is_integer else PLAIN
    if name not in METHODS:
        raise OptionError(f"unknown method {name!r}; choose from {choices(METHODS)}")
    if scheme.dtype in MICROSCALED and not METHODS[name].microscaled:
        raise OptionError(f"--method {name} needs --mode affine; {scheme} is rounded to nearest")
    return METHODS[name]
