"""Decides how a neural network is sharded over a cluster.

>>> plan = sbp.plan("configs/mt5_2x4.yaml", {"parallel.strategy": "megatron"})
>>> plan.parameters["lm_head.weight"]["layout"]
'(B, S(0))'

With `inputs`, `plan` takes any PyTorch module, and `sbp.torch.apply` runs the plan on it.
"""

from ._errors import Error, InputError, NoPlanError, PlanWarning
from ._plans import Plan, SavedPlan, load, plan
from ._queries import diagnose, reshard, signatures
from ._results import Finding, Parameter, Route, Signature, Signatures, Step

__version__ = "0.1.0"
__all__ = [
    "Error",
    "Finding",
    "InputError",
    "NoPlanError",
    "Parameter",
    "Plan",
    "PlanWarning",
    "Route",
    "SavedPlan",
    "Signature",
    "Signatures",
    "Step",
    "diagnose",
    "load",
    "plan",
    "reshard",
    "signatures",
]
