"""The configuration for quantizing a model in memory. It resolves to the converter's `Plan`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from mlxq.plan.rules import Rule, parse_scheme
from mlxq.runtime import OptionError
from mlxq.tensor.observers.ranges import Observer, fresh_observer
from mlxq.tensor.scheme import MICROSCALED, Block, Scheme

Precision = Scheme | str | int | None


@dataclass(frozen=True)
class QuantizationConfig:
    """Types, granularity and observers for `quantize_model` and `prepare_qat`.

    Attributes:
        dtype, block, symmetric: The weights' `Scheme`.
        observer: Chooses the weights' ranges, by name or as an `Observer` with its settings.
        weights, biases: Whether to quantize them. Each bias vector is a single block.
        activations: `"static"` quantizes each layer's input in a calibrated range, and `"dynamic"`
            in a range computed on each call. None leaves the inputs as floats.
        activation_dtype: The inputs' integer type.
        activation_block: `"tensor"`, or for dynamic ranges `"token"`.
        activation_observer: Chooses static ranges.
        output_layer: Whether to quantize the layer that gives the model's output.
        layers: Pattern -> `"int4"`, `"int8"`, `"float16"`, `"float32"`, `"skip"`, any other element
            type, a `Scheme`, or the `BITS[:GROUP]` of `--layer`. The last match wins.

    Raises:
        OptionError: A value is unknown, or the config would quantize nothing.
    """

    dtype: str = "int8"
    block: Block = "channel"
    symmetric: bool = False
    observer: str | Observer = "minmax"
    weights: bool = True
    biases: bool = False
    activations: str | None = None
    activation_dtype: str = "int8"
    activation_block: str = "tensor"
    activation_observer: str | Observer = "percentile"
    output_layer: bool = False
    layers: Mapping[str, Precision] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.activations not in (None, "static", "dynamic"):
            raise OptionError(f"activations is 'static', 'dynamic' or None: {self.activations!r}")
        blocks = ("tensor", "token") if self.activations == "dynamic" else ("tensor",)
        if self.activation_block not in blocks:
            raise OptionError("activation_block is 'tensor', or 'token' with activations='dynamic'")
        if not Scheme(self.activation_dtype).is_integer:
            raise OptionError(f"activations take an integer type, not {self.activation_dtype}")
        if not (self.weights or self.biases or self.activations):
            raise OptionError("the config quantizes neither weights, biases nor activations")
        # Validate these now, instead of when the config is first used.
        fresh_observer(self.observer)
        fresh_observer(self.activation_observer)
        self._scheme_of(self.dtype)
        self._rules()

    @property
    def scheme(self) -> Scheme:
        return self._scheme_of(self.dtype)

    def _scheme_of(self, dtype: str) -> Scheme:
        return Scheme(dtype, None if dtype in MICROSCALED else self.block, self.symmetric)

    def _rules(self, more: Iterable[tuple[str, Precision]] = ()) -> list[Rule]:
        rules = []
        for pattern, value in (*self.layers.items(), *more):
            text = str(value).strip().lower()
            if isinstance(value, Scheme):
                scheme: Scheme | None = value
            elif text.startswith(("int", "uint", "float", "bfloat")):
                scheme = self._scheme_of(text)
            else:
                scheme = parse_scheme(text, self.scheme)
            rules.append(Rule(pattern.strip(), scheme, f"the rule for {pattern}"))
        return rules

    def _input_scheme(self) -> Scheme | None:
        """Return the scheme for inputs [tokens, width], treating each token as a channel."""
        block = "channel" if self.activation_block == "token" else "tensor"
        return Scheme(self.activation_dtype, block, self.symmetric) if self.activations else None
