"""The name under which tests/methods/test_joint.py still imports the policy."""

from ffscil.sites.policy import agreed_plan, plan_for_sites

__all__ = ["agreed_plan", "plan_for_sites"]
