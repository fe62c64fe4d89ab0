"""Any loss as a custom objective for `lightgbm.train` and `xgboost.train`."""

from fusedloss.boosting._objective import Objective

__all__ = ["Objective"]
