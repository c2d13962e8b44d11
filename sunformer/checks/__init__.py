"""`sunformer check`: the ops and the step on this machine's device, against references."""
