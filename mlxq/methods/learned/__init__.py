"""Learned rounding: GPTQ, and then gradient descent on each block's codes, scales and biases.

GPTQ minimises the error of each layer's own output. This method minimises the error of a whole
block's output, so that its layers can compensate for each other, and it weights each error by its
effect on the model's predictions. That is the block reconstruction of BRECQ (Li et al., 2021,
arXiv:2102.05426). The codes are updated with a straight-through estimator, as in SignRound (Cheng
et al., 2023, arXiv:2309.05516).

The differences from those papers:

- The start is GPTQ's result, not rounding to nearest. GPTQ solves a block on the outputs of the
  blocks that have been learned before it.
- The error is weighted by the whole Fisher matrix of the residual stream, not by its diagonal.
- The gradient of a code is corrected by the loss's curvature, so that codes settle.
- As in our GPTQ, the target compensates for only half of the earlier blocks' error.
- The output head is learned against the KL divergence itself.
- A learned result is kept only if it is better on held-out batches.

The files, from the whole model down to one weight:

    sequential.py  the blocks in the order of the forward pass
    batches.py     small batches, of which some are held out
    fisher.py      what an error in each block's output costs
    block.py       one block's loss
    head.py        the head's loss, and which of its rows are learned
    training.py    the steps on any loss, the choice by held-out batches, and the outcome
    weight.py      one weight's variables, and Adam on them
"""

__all__: list[str] = []
