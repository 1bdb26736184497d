"""`milepost plan`: a run's own placement and sizing, on hardware that is only described."""

from milepost.planning.advice import advise
from milepost.planning.machines import Machines
from milepost.planning.planner import Planner
from milepost.planning.report import describe_advice, describe_forecast

__all__ = ["Machines", "Planner", "advise", "describe_advice", "describe_forecast"]
