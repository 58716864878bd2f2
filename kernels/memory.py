"""What a job allocates."""

from typing import Any

from widelimit.kernels import devices
from widelimit.kernels.plan import Plan


def require_room(plan: Plan, xp: Any) -> None:
    slots = max(plan.slots, default=0)
    devices.require_memory(
        xp,
        8 * devices.threads(xp) * (2 * plan.term_slots + 2 * sum(plan.slots) + 12 * slots),
        f"one pair of inputs, with {slots:,} pixel pairs at a time,",
        "Use smaller inputs, fewer avg_pool layers, or widelimit.monte_carlo",
    )
