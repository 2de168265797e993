"""GPTQ: rounding a layer's columns in turn, and adjusting later ones to compensate for each error.

The paper is "GPTQ: Accurate Post-Training Quantization for Generative Pre-trained Transformers"
(Frantar et al., 2022, arXiv:2210.17323). For inputs X [samples, width], it minimises e H eᵀ over
the errors e of each row of the weight, where H = XᵀX [width, width].

The differences from the paper:

- A layer is fitted to give the float model's outputs from the quantized model's inputs, as in GPTAQ
  (Li et al., 2025, arXiv:2504.02692), but only halfway. A layer that adds to the residual stream
  also compensates for that stream's drift.
- H is damped by its sampling noise, which is tens of times the authors' 1% of the diagonal.
- Columns are ordered by decreasing input size, like the authors' `act_order`. Each group stays
  together, because MLX's format has no group index.
- A group's scale and bias are not fixed beforehand. Several candidates go through the group's own
  error feedback, and the best is kept.
- While many columns are left, several groups are rounded at once, which saves most launches.
- Coordinate descent under the full Hessian then refits the scales and chooses the codes again.

The files, from the whole model down to one group:

    sequential.py      the layers in the order of the forward pass
    paired_run.py      the float and the quantized model, side by side
    residuals.py       which layers add to the residual stream
    collecting.py      a layer's Hessian, from the calls that wait at it
    hessian_files.py   Hessians that wait on disk
    layer_solver.py    one layer, on all cores and ranks
    head.py            the output head alone, for the default method
    few_samples.py     a wide matrix with few samples, for the special tokens' correction
    factoring.py       the order of the columns, and the factors of the Hessian
    error_feedback.py  the algorithm itself, on some rows
    scale_search.py    the scales and biases of the groups of one step
    descent.py         the coordinate descent that follows
    sweep.py           the walk over the columns

The Hessian's running sums, and their damping, are in `mlxq/tensor/observers/hessian.py`.
"""

__all__: list[str] = []
