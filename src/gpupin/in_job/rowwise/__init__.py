"""Which of torch's operators keep the samples of a batch apart, and where those samples lie in the results.

This package knows nothing of ranks or of training. `rules.py` answers for the common operators, `probing.py` measures
any other, and `reductions.py` recognises the sums and means over samples.
"""
