"""`python -m fusedloss` prints `fusedloss.info()`."""

import json

from fusedloss import info

print(json.dumps(info(), indent=2))
